import pytest

from msa_core.errors import InvalidArgument
from msa_server.gateway.text.answer_prompt import AnswerPrompt
from tests.support import tiny
from tests.support.cluster import ask, start_cluster


async def test_an_operators_prompt_wraps_the_question_and_its_passages(tmp_path):
    wording = AnswerPrompt('Reply as {"a": 1}. Q: {question} Notes: {passages} End.')
    checkpoint, settings = tiny.ordinary(tmp_path / "model"), {"answer_prompt": wording}
    async with start_cluster(tmp_path, checkpoint, corpus=tiny.CORPUS, grpc=False, gateway=settings) as cluster:
        routing = {"selections": {"numbers": [3]}}
        answer = await ask(cluster.api, "{passages} \\1?", routing=routing, stopping={"max_tokens": 1})
    assert f'Reply as {{"a": 1}}. Q: {{passages}} \\1? Notes: {tiny.CORPUS[3]} End.' in answer.transcript


@pytest.mark.parametrize("text", ["{question}", "{passages}", "{context} {question}", "{passages}{question}{passages}"])
def test_a_prompt_must_have_both_places_once(text):
    with pytest.raises(InvalidArgument, match="once each"):
        AnswerPrompt(text)
