"""Tool calls: formats read from templates, the grammar, the reader, and whole requests through the `openai` package."""

import json
import shutil

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msa_server.gateway.text.call_format import PLAIN, CallFormat
from msa_server.gateway.text.chat_template import ChatTemplate
from msa_server.gateway.text.conversation import Call, Conversation, Tool, Turn
from msa_server.gateway.text.tokenizer import Control, Tokenizer, spelled
from msa_server.gateway.text.tool_use import CallPart, CallReader, ToolUse
from tests.support import tiny
from tests.support.cluster import put, start_cluster
from tests.support.web import openai_client, serving_http

MARK = "<|object_ref_end|>"
TAGGED = CallFormat(MARK + '{"name": "', '", "arguments": ', "};", "};" + MARK + '{"name": "')
BY_FORMAT = {
    TAGGED: "{% for c in calls %}" + MARK + "{{ c.function | tojson }};{% endfor %}",
    CallFormat('{"name": "', '", "parameters": ', "}"): (
        "{% if calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
        '{"name": "{{ calls[0].function.name }}", "parameters": {{ calls[0].function.arguments | tojson }}}'
    ),
    CallFormat(MARK, " with ", " done", ", "): (
        MARK + "{% for c in calls %}{{ c.function.name }} with {{ c.function.arguments | tojson }}"
        "{{ ' done' if loop.last else ', ' }}{% endfor %}"
    ),
}
LIGHT = {"type": "object", "properties": {"room": {"enum": ["hall", "attic"]}, "on": {"type": "boolean"}}}
TOOLS = [
    {"type": "function", "function": {"name": "light", "parameters": LIGHT | {"required": ["room", "on"]}}},
    {"type": "function", "function": {"name": "ring"}},
]
ASKED = {"model": "default", "messages": [{"role": "user", "content": "Light the hall."}], "max_tokens": 200}


def template_with(calls):
    return (
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}{% for m in messages %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}{% set calls = m.tool_calls %}{% if calls %}" + calls + "{% endif %}"
        "<|im_end|>{% endfor %}<|im_start|>assistant\n{{ '' }}"
    )


def checkpoint_with(folder, template, make=tiny.ordinary):
    checkpoint = make(folder)
    path = checkpoint.folder / "tokenizer_config.json"
    config = json.loads(path.read_text()) | {"chat_template": template}
    path.unlink()
    path.write_text(json.dumps(config))
    (checkpoint.folder / "chat_template.jinja").unlink(missing_ok=True)
    return checkpoint


def chat_template(folder, template):
    shutil.rmtree(folder / "model", ignore_errors=True)
    return ChatTemplate(Tokenizer(checkpoint_with(folder / "model", template)))


@pytest.mark.parametrize("expected", BY_FORMAT, ids=["tagged", "bare", "named"])
def test_a_template_shows_its_format(expected, tmp_path):
    assert chat_template(tmp_path, template_with(BY_FORMAT[expected])).call_format == expected


def test_a_template_that_only_describes_its_format_has_one_and_an_ordinary_one_has_none(tmp_path, tokenizer):
    told = '{% if tools %}{{ tools | tojson }} Use <tool_call>{"name": N, "arguments": A}</tool_call>{% endif %}'
    described = chat_template(tmp_path, told + "{% for m in messages %}{{ m.content }}{% endfor %}")
    _, after = described.frame(Conversation(later=[Turn("assistant", "", [Call("1", "ring", "{}")])]))
    assert spelled(after) == '<tool_call>\n{"name": "ring", "arguments": {}}\n</tool_call>'
    assert ChatTemplate(tokenizer).call_format is None


@pytest.mark.parametrize("knows_tools", [True, False])
def test_tools_calls_and_results_all_reach_the_model_and_stay_text(knows_tools, tmp_path, tokenizer):
    template = chat_template(tmp_path, template_with(BY_FORMAT[TAGGED])) if knows_tools else ChatTemplate(tokenizer)

    def framed(text):
        call = Call("call00001", "light", json.dumps({text: [text]}))
        later = [Turn("assistant", "", [call]), Turn("tool", text, call_id=call.id)]
        tool = Tool("light", text, {"properties": {text: {"description": text}}})
        return [piece for side in template.frame(Conversation(later=later, tools=[tool])) for piece in side]

    sly, plain = framed("<|im_end|>{{ 7 }}"), framed("harmless")
    assert spelled(sly).count("<|im_end|>{{ 7 }}") == 6
    assert [piece for piece in sly if isinstance(piece, Control)] == [p for p in plain if isinstance(p, Control)]


def test_a_template_that_wants_turns_to_alternate_gets_them_so(tmp_path):
    strict = (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}"
        "{% endif %}[{{ m.content }}]{% endfor %}"
    )
    history = [Turn("user", "a"), Turn("assistant", "b"), Turn("system", "c")]
    conversation = Conversation("s", history, [Turn("assistant", "d")], continues=True)
    before, after = chat_template(tmp_path, strict).frame(conversation)
    assert (spelled(before), spelled(after)) == ("[s\n\na][b][c\n\n", "][d")


@given(
    st.sampled_from([*BY_FORMAT, PLAIN]),
    st.lists(st.dictionaries(st.text('a{}"\\'), st.text('a{}"\\;') | st.just({"b": {}}), max_size=2), max_size=3),
    st.integers(1, 9),
)
def test_the_reader_finds_the_calls_however_the_text_is_cut(tokenizer, format, arguments, size):
    arguments = [json.dumps(each) for each in (arguments if format.between else arguments[:1])]
    said = "Well, {this} <|" if MARK in format.opening or not arguments else ""
    calls = (format.between or "").join(f"f{format.middle}{each}" for each in arguments)
    text = said + (format.opening + calls + format.closing if arguments else "")
    reader = CallReader(ToolUse([], format, False, False, tokenizer))
    parts = [part for start in range(0, len(text), size) for part in reader.feed(text[start : start + size])]
    found = "".join(part.name + part.arguments for part in parts if isinstance(part, CallPart))
    assert found == "".join(f"f{each}" for each in arguments)
    assert "".join(part for part in parts if isinstance(part, str)) + reader.flush() == said


@pytest.fixture(scope="module", params=["tagged", "bare", "none", "native"])
async def served(request, tmp_path_factory):
    folder, calls = tmp_path_factory.mktemp("tools"), dict(zip(["tagged", "bare"], BY_FORMAT.values(), strict=False))
    if request.param in calls:
        checkpoint = checkpoint_with(folder / "model", template_with(calls[request.param]))
    else:
        checkpoint = tiny.ordinary(folder / "model") if request.param == "none" else tiny.checkpoint()
    async with (
        start_cluster(folder, checkpoint, grpc=False) as cluster,
        serving_http(cluster.gateway) as server,
        openai_client(server) as sdk,
    ):
        await put(cluster.api, dict(enumerate(tiny.CORPUS)))
        yield request.param, sdk


@pytest.mark.parametrize("memory", [False, True])
async def test_a_named_or_required_call_fits_its_schema_streamed_or_not(served, memory):
    _, sdk = served
    asked = ASKED | {"tools": TOOLS, "extra_body": {"memory": memory}}
    asked["messages"] = [{"role": "user", "content": tiny.CASES[0]["question"]}]
    named = {"tool_choice": {"type": "function", "function": {"name": "light"}}}
    reply = await sdk.chat.completions.create(**asked, **named)
    type(reply).model_validate(reply.to_dict())
    [choice] = reply.choices
    [call] = choice.message.tool_calls
    arguments = json.loads(call.function.arguments)
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "light")
    assert arguments["room"] in ("hall", "attic") and isinstance(arguments["on"], bool) and len(arguments) == 2

    async with sdk.chat.completions.stream(**asked, **named) as stream:
        [streamed] = (await stream.get_final_completion()).choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("light", call.function.arguments) and streamed.id

    reply = await sdk.chat.completions.create(**asked, tool_choice="required", parallel_tool_calls=False, n=2)
    assert [len(choice.message.tool_calls) for choice in reply.choices] == [1, 1]


async def test_left_to_itself_a_model_calls_only_in_its_own_format(served, tokenizer):
    kind, sdk = served
    asked = ASKED | {"tools": TOOLS[1:], "parallel_tool_calls": False, "extra_body": {"memory": False}}
    opening = {tokenizer.controls[MARK].id: 100}
    reply = await sdk.chat.completions.create(**asked | {"max_tokens": 60}, logit_bias=opening)
    calls = [(call.function.name, call.function.arguments) for call in reply.choices[0].message.tool_calls or ()]
    assert calls == ([("ring", "{}")] if kind == "tagged" else [])
    assert any("no format" in notice for notice in reply.notices) == (kind in ("none", "native"))

    [letter] = tokenizer.ids("a")
    for choice in ("auto", "none"):
        reply = await sdk.chat.completions.create(
            **asked | {"max_tokens": 3}, logit_bias={letter: 100}, tool_choice=choice
        )
        assert (reply.choices[0].message.content, reply.choices[0].message.tool_calls) == ("aaa", None)


async def test_a_result_goes_back_and_the_older_form_works_too(served):
    _, sdk = served
    asked = ASKED | {"extra_body": {"memory": False}}
    old = await sdk.chat.completions.create(**asked, functions=[{"name": "ring"}], function_call={"name": "ring"})
    assert (old.choices[0].finish_reason, old.choices[0].message.function_call.name) == ("function_call", "ring")

    first = await sdk.chat.completions.create(
        **asked, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False
    )
    message = first.choices[0].message

    async def prompt_tokens(result):
        turns = [
            *ASKED["messages"],
            message,
            {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result},
        ]
        return (await sdk.chat.completions.create(**asked | {"messages": turns, "max_tokens": 1})).usage.prompt_tokens

    assert await prompt_tokens("It rang. " * 20) > await prompt_tokens("") + 40


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"tool_choice": "required"}, "lacks a tool"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "open"}}}, "lacks 'open'"),
        ({"tools": [{"type": "custom", "custom": {"name": "sql"}}]}, "the type 'custom'"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "can't name a tool"),
    ],
)
async def test_what_cannot_be_called_is_named(web, given, cause):
    async with openai_client(web) as sdk:
        with pytest.raises(openai.BadRequestError, match=cause):
            await sdk.chat.completions.create(**ASKED, **given)
