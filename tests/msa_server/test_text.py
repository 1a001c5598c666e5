import shutil

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from msa_core.checkpoint import Checkpoint
from msa_server.gateway.text.outline import Outline
from msa_server.gateway.text.splitting import split, split_pages
from msa_server.gateway.text.streaming import AnswerText, Detokenizer, StopStrings
from msa_server.gateway.text.templates import Passage, Templates
from msa_server.gateway.text.tokenizer import Tokenizer
from tests.support import tiny

FRAGMENTS = [
    "<|im_end|>",
    "<|im_start|>",
    "<|object_ref_end|>",
    "<|",
    "|>",
    "the",
    " ",
    ". ",
    "\n",
    "\n\n",
    "雾",
    "☕",
    "é",
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text("ab", max_size=9), max_size=60).map("".join)


def test_passages_and_the_prefix_are_framed_as_in_the_reference(tokenizer):
    templates, memory = Templates(tokenizer), tiny.golden("memory")
    assert templates.memory_prefix == memory["prefix_token_ids"]
    assert [templates.passage(*pair) for pair in enumerate(tiny.CORPUS)] == [
        d["token_ids"] for d in memory["documents"]
    ]


@given(text=texts)
def test_text_never_becomes_a_control_token(tokenizer, text):
    controls, templates = {control.id for control in tokenizer.controls.values()}, Templates(tokenizer)
    assert not controls & set(templates.passage(3, text)[1:-1])
    prefix, rest = templates.answer_prompt(text, [Passage(0, "id", text, text)])
    assert sum(token in controls for token in prefix + rest) == 3
    assert tokenizer.decode(tokenizer.encode([text]).ids) == text


TAGS = ["<think>", "</think>", "<tool_call>", "<|fim_prefix|>", "<｜User｜>", "[TOOL_CALLS]", "[/INST]"]
WORDS = ["    ", "\n\n\n", "photosynthesis", "<=>x", "[1]"]


@pytest.fixture(scope="module", params=[False, True], ids=["raw", "normalized"])
def extended(request, tmp_path_factory):
    """Our tokenizer and transformers', with added tokens that aren't special and a template that uses some."""
    checkpoint = tiny.variant(tmp_path_factory.mktemp("extended") / "model")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
    theirs.add_tokens([tokenizers.AddedToken(text, normalized=request.param) for text in TAGS + WORDS])
    theirs.chat_template = (
        "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<think>\n"
        "{% if not enable_thinking %}\n</think>\n{% endif %}"
    )
    theirs.save_pretrained(checkpoint.folder)
    return Tokenizer(checkpoint), theirs


@pytest.mark.parametrize("tag", TAGS)
def test_text_never_becomes_an_added_tag_but_a_template_does(extended, tokenizer, tag):
    ours, theirs = extended
    text = f"a {tag}b{tag}"
    assert ours.ids(text) == ours.encode([text]).ids == tokenizer.ids(text)
    assert ours.encode(ours.parse(text)).ids == theirs.encode(text)
    assert ours.ends_with(theirs.encode(f"{text}\n"), tag)
    assert not ours.ends_with(ours.ids(text), tag)


@pytest.mark.parametrize("word", WORDS)
def test_added_tokens_that_are_text_stay_tokens(extended, word):
    ours, theirs = extended
    assert ours.ids(f"a{word}b") == theirs.encode(f"a{word}b")
    assert theirs.convert_tokens_to_ids(word) in ours.ids(f"a{word}b")


@pytest.mark.parametrize("thinking", [False, True])
def test_a_template_keeps_its_thinking_tags(extended, thinking):
    ours, theirs = extended
    prefix, rest = Templates(ours).answer_prompt("Who?", [], thinking=thinking)
    chat = [{"role": "user", "content": "Who?"}]
    assert prefix + rest == theirs.apply_chat_template(chat, enable_thinking=thinking)["input_ids"]
    assert ours.ends_with(rest, "<think>") == thinking


def test_a_chat_prompt_is_what_the_models_own_template_gives(smol):
    prefix, rest = Templates(Tokenizer(smol)).answer_prompt("Who {{ is }} she?", [])
    theirs = transformers.AutoTokenizer.from_pretrained(smol.folder)
    chat = [{"role": "user", "content": "Who {{ is }} she?"}]
    assert prefix + rest == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert theirs.decode(prefix).endswith("<|im_start|>user\n")


def test_a_tokenizer_without_chatml_or_a_template_uses_its_own_ends(tmp_path):
    words = {"<s>": 0, "</s>": 1, "?": 2, "hi": 3}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(
        tmp_path
    )
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny.MODEL / name, tmp_path)
    templates = Templates(Tokenizer(Checkpoint.open(str(tmp_path))))
    assert templates.passage(0, "hi ") == [0, 2, 3, 2, 1]
    assert templates.answer_prompt("hi", []) == ([0], [3, 2])


@given(text=texts)
def test_streamed_text_is_whole_characters(tokenizer, text):
    detokenizer = Detokenizer(tokenizer.decode)
    assert "".join(detokenizer.feed(token) for token in tokenizer.encode([text]).ids) == text


def test_a_decoder_that_drops_the_leading_space_keeps_the_inner_ones():
    pieces = [" one", " two", "", " three"]
    detokenizer = Detokenizer(lambda ids: "".join(pieces[i] for i in ids).removeprefix(" "))
    assert "".join(map(detokenizer.feed, range(4))) == "one two three"


@given(
    parts=st.lists(st.text("ab \n", max_size=4), max_size=10),
    stops=st.lists(st.text("ab\n", min_size=1, max_size=4), max_size=3),
)
def test_stop_strings_cut_the_same_wherever_tokens_break(parts, stops):
    def cut(text):
        for end in range(len(text) + 1):
            if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                return text[: end - max(lengths)]
        return text

    for stream, expected in (
        (StopStrings(stops), cut("".join(parts))),
        (AnswerText(stops), cut("".join(parts).lstrip()).rstrip()),
    ):
        assert "".join(map(stream.feed, parts)) + stream.flush() == expected


@given(text=texts, limit=st.integers(1, 40))
def test_passages_fit_the_limit_and_lose_nothing(tokenizer, text, limit):
    passages = list(split(text, limit, tokenizer))
    assert "".join(passages) == text
    assert all(len(tokenizer.encode([passage]).ids) <= limit or len(passage) == 1 for passage in passages)


@pytest.mark.parametrize("gap", ["\n\n", " "])
def test_passages_end_at_paragraphs_or_else_sentences(tokenizer, gap):
    passages = list(split(gap.join(["Snow owls nest in the ruined mill."] * 9), 50, tokenizer))
    assert len(passages) > 1 and all(p.strip().startswith("Snow") and p.strip().endswith("mill.") for p in passages)


def test_chinese_passages_end_at_sentences(tokenizer):
    passages = list(split("雾山的守护者是林婆婆。" * 12, 40, tokenizer))
    assert len(passages) > 1 and all(passage.endswith("。") for passage in passages)


@given(pages=st.lists(texts, min_size=1, max_size=4).filter(any), limit=st.integers(1, 40))
def test_every_passage_lies_at_its_span_and_on_its_page(tokenizer, pages, limit):
    text, starts = "".join(pages), [len("".join(pages[:i])) for i in range(len(pages))]
    passages = list(split_pages(text, starts, Outline(""), limit, tokenizer))
    assert all(text[start:].startswith(passage) for start, _, passage in passages)
    assert ["".join(p for _, page, p in passages if page == n + 1) for n in range(len(pages))] == pages
