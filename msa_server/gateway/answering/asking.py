"""Ask: runs the loop that suits the bank, and gathers its events into the whole answer."""

from contextlib import aclosing
from typing import Protocol

from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.adapted import AdaptedLoop
from msa_server.gateway.answering.native import NativeLoop
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.view import View
from msa_server.gateway.nodes.dispatch import Dispatcher

_FINISH_NOTES = {
    api.FINISH_REASON_LENGTH: "the answer was cut short",
    api.FINISH_REASON_NOTHING_RELEVANT: "no passage is relevant, so the model wasn't asked",
    api.FINISH_REASON_NO_ANSWER: "the model ended without an answer",
    api.FINISH_REASON_MAX_ROUNDS: "no answer within the most rounds allowed",
    api.FINISH_REASON_MAX_INJECTED_TOKENS: "no answer within the most passage text allowed",
}


class AnswerLoop(Protocol):
    def events(self) -> Stream[api.AskResponse]:
        """Retrieves, builds prompts and generates. The last event is an `answer` with how it finished."""
        ...


def answer(nodes: Dispatcher, view: View, run: Run, question: Question, explain: bool) -> Stream[api.AskResponse]:
    loop: AnswerLoop = NativeLoop(view, run, question) if view.native else AdaptedLoop(nodes, view, run, question)
    return _gathered(loop, view, run, question, explain)


async def _gathered(
    loop: AnswerLoop, view: View, run: Run, question: Question, explain: bool
) -> Stream[api.AskResponse]:
    """Passes the loop's events on, and gathers them into the last."""
    answer = api.Answer(question=question.text, notices=view.notices)
    texts: list[str] = []
    thoughts: list[str] = []
    for notice in view.notices:
        yield api.AskResponse(notice=notice)
    async with aclosing(loop.events()) as events:
        async for event in events:
            match event.WhichOneof("event"):
                case "notice":
                    answer.notices.append(event.notice)
                case "round":
                    if explain:
                        await view.name_documents(*event.round.selections)
                    answer.rounds.append(event.round)
                case "citation":
                    answer.citations.append(event.citation)
                case "text":
                    texts.append("" if event.choice else event.text)
                    event.usage.CopyFrom(run.usage)
                case "reasoning":
                    thoughts.append("" if event.choice else event.reasoning)
                    event.usage.CopyFrom(run.usage)
                case "answer":
                    answer.text = "".join(texts)
                    answer.reasoning = "".join(thoughts)
                    answer.finish_note = _FINISH_NOTES.get(event.answer.finish_reason, "")
                    if run.modes.rules.grammar and event.answer.finish_reason != api.FINISH_REASON_LENGTH:
                        answer.refusal = answer.finish_note
                    answer.missing_shards.extend(sorted(view.missing_shards))
                    for notice in view.partial_notices():
                        answer.notices.append(notice)
                        yield api.AskResponse(notice=notice)
                    for routed, timings in zip(answer.rounds, run.rounds, strict=True) if explain else ():
                        routed.timings.CopyFrom(timings)
                    event.answer.MergeFrom(answer)
                    event.answer.MergeFrom(api.Answer(prompt=run.prompt_scores, usage=run.usage, timings=run.finish()))
            yield event
