"""What the gateway makes of plain text: sentences, languages, follow-ups, intents, and the check of an answer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msa_server.gateway.text.conversation import Turn
from msa_server.gateway.text.follow_ups import whole_question
from msa_server.gateway.text.intents import courtesy_reply, summary_request
from msa_server.gateway.text.languages import is_english_question
from msa_server.gateway.text.support import Evidence
from msa_server.gateway.text.templates import Passage
from msa_server.gateway.text.terms import terms_of
from msa_server.gateway.text.words import sentences_of, words_of

TEXT = (
    "The Tarn bridge was built by Orla Venn in 1931. It cost 12,500 crowns, and has four arches of 7.50 metres. "
    'She called it "a plain thing, built to last".'
)
EVIDENCE = Evidence([Passage(0, "Devon_2020.md", "Kelmouth", TEXT)], lambda word: word in ("According", "Yes"))


def history(*texts):
    return [Turn(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]


def test_words_keep_their_marks_and_unspaced_scripts_go_by_character():
    assert words_of("Cafe\u0301_no.7 हिन्दी ＡＢ東京") == ["Café", "no", "7", "हिन्दी", "AB", "東", "京"]


def test_the_terms_that_shards_store_stay_as_they_are():
    assert terms_of("The BRIDGES") == terms_of("bridgé") == [7804962431927278105]


@pytest.mark.parametrize(
    "sentences",
    [
        ["It is e.g. no. 7, in a\nwrapped line.", " Is it?", " Да."],
        ["甲。", "乙？", "丙"],
        ["# A", "\n\nB", "\n- c", "\n- d"],
    ],
)
def test_sentences_end_at_their_marks_and_not_at_a_wrapped_line(sentences):
    assert sentences_of("".join(sentences)) == [sentence.strip() for sentence in sentences]


def test_english_is_told_from_other_languages():
    english = ["Who was Dvořák?", "wifi password", "Is the café open on Sundays?"]
    others = ["Was kostet ein Ticket?", "Wann wurde Tesla in Smiljan geboren?", "Qui a gagné ?", "Кто выиграл NFL?"]
    assert all(map(is_english_question, english)) and not any(map(is_english_question, others))


@pytest.mark.parametrize(
    ("question", "kept", "dropped"),
    [
        ("And after that?", ["built the Tarn bridge", "Orla Venn"], []),
        ("Why?", ["built the Tarn bridge"], []),
        ("Where was she born?", ["Orla Venn", "born"], ["built"]),
        ("How long is the bridge?", ["Tarn"], ["built"]),
        ("What about the Aske bridge?", ["Who built", "Aske"], ["Tarn", "Orla"]),
        ("Где она родилась?", ["Orla Venn"], []),
    ],
)
def test_a_follow_up_gains_what_it_refers_to(question, kept, dropped):
    whole = whole_question(question, history("Who built the Tarn bridge?", "Orla Venn."))
    assert all(words in whole for words in kept) and not any(words in whole for words in dropped)


def test_a_subject_carries_through_several_follow_ups():
    said = history("Who built the Tarn bridge?", "Orla Venn.", "When was she born?", "In 1890.")
    assert "Orla Venn" in whole_question("And where did she die?", said)


@pytest.mark.parametrize(
    "question",
    [
        "When is glass collected?",
        "And what is photosynthesis?",
        "Who built the Aske bridge?",
        "Is there a lift?",
        "What did Marta Quill say about her first harbour clock?",
    ],
)
def test_a_change_of_subject_stays_as_it_is(question):
    assert whole_question(question, history("Who built the Tarn bridge?", "Orla Venn.")) == question


def test_a_question_is_no_greeting_and_no_request_for_a_summary():
    for question in ("Hello, who built the bridge?", "Hi-fi prices?", "Where is the summary kept?", "Resume the job?"):
        assert not courtesy_reply(question) and not summary_request(question)
    wholes = [
        "Could you summarize the paper in 3 bullet points?",
        "tl;dr",
        "What is this file about?",
        "Fasse das Dokument zusammen",
    ]
    assert all(summary_request(message).is_of_document for message in wholes)
    assert not summary_request("Summarise the rules for refunds").is_of_document


@pytest.mark.parametrize(
    ("answer", "unsupported"),
    [
        ("According to the text, Orla Venn's bridge in Kelmouth cost 12500 crowns.", []),
        ("1. It has 4 arches.\n2. Each is 7.5 metres, which is one of its marks.", []),
        ("She said \u201cA plain thing ... to last.\u201d", []),
        ("Orla Venn built the bridge, as Devon 2020 says.", []),
        ("Yes, it was built in 1932.", ["1932"]),
        ("It has five arches, and cost 125 crowns.", ["five", "125"]),
        ("France.", ["France"]),
        ("It was built by Orla Quill.", ["Orla Quill"]),
        ('She called it "a grand thing. It will last".', ["a grand thing. It will last"]),
        ("She called it 'built to fall', didn't she?", ["built to fall"]),
    ],
)
def test_what_no_passage_holds_is_unsupported_and_has_no_source(answer, unsupported):
    claims = EVIDENCE.check(answer)
    assert [detail for claim in claims for detail in claim.unsupported] == unsupported
    assert bool(claims[0].sources) != bool(unsupported)


@given(st.text(st.sampled_from("aB 1.,\n\"'?!雾\u0301ß İ"), max_size=30))
def test_any_text_can_be_read_and_supports_itself(text):
    whole_question(text, history(text, text))
    summary_request(text)
    claims = Evidence([Passage(0, "id", "", text)], lambda word: False).check(text)
    assert all(text[claim.start :].startswith(claim.text) and not claim.unsupported for claim in claims)
