"""Writes what answering yields as the inference calls' responses."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from itertools import starmap
from typing import Any

from msa_core.proto import api
from msa_core.routing import round_of, selection_of
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.events import (
    Called,
    Checked,
    Cited,
    Completion,
    Delta,
    Event,
    Finish,
    Finished,
    Judged,
    Notice,
    Ranked,
    Routed,
)
from msa_server.gateway.answering.found import Found
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.view import View
from msa_server.gateway.nodes.results import Scores
from msa_server.gateway.text.conversation import Call
from msa_server.gateway.text.support import Claim
from msa_server.gateway.text.templates import Passage
from msa_server.messages import timestamp

_FINISH_REASONS = {finish: f"FINISH_REASON_{finish.name}" for finish in Finish}
_FINISH_NOTES = {
    Finish.STOP: "",
    Finish.TOOL_CALLS: "",
    Finish.LENGTH: "the answer was cut short",
    Finish.NOTHING_RELEVANT: "no passage is relevant, so the model wasn't asked",
    Finish.NO_ANSWER: "the model ended without an answer",
    Finish.MAX_ROUNDS: "no answer within the most rounds allowed",
    Finish.MAX_INJECTED_TOKENS: "no answer within the most passage text allowed",
}


class AskWriter:
    """Sends each event as it comes, and gathers them all into the last message."""

    def __init__(self, question: Question, view: View, run: Run, explain: bool) -> None:
        self._view = view
        self._run = run
        self._explain = explain
        self._answer = api.Answer(question=question.text)
        self._texts: list[str] = []
        self._thoughts: list[str] = []

    async def messages(self, events: Stream[Event], notices: Sequence[str]) -> Stream[api.AskResponse]:
        async with aclosing(events):
            for text in (*notices, *self._view.notices):
                yield self._notice(text)
            async for event in events:
                match event:
                    case Delta():
                        if event.text or event.reasoning or event.scores:
                            yield self._delta(event)
                    case Called(choice, position, part):
                        call = _call_message(position, part)
                        yield api.AskResponse(call=call, choice=choice, usage=_usage(self._run))
                    case Notice(text):
                        yield self._notice(text)
                    case Routed(selections):
                        routed = round_of(selections)
                        if self._explain:
                            await _name_documents(self._view, _hits_in(routed.selections))
                        self._answer.rounds.append(routed)
                        yield api.AskResponse(round=routed)
                    case Ranked(found) if self._explain:
                        candidates = [api.Candidate(**each._asdict()) for each in found.candidates()]
                        await _name_documents(self._view, candidates)
                        self._answer.candidates.extend(candidates)
                    case Cited(passage):
                        citation = citation_message(passage)
                        self._answer.citations.append(citation)
                        yield api.AskResponse(citation=citation)
                    case Judged(relevance):
                        self._answer.relevance = relevance
                    case Checked(claim):
                        checked = _claim_message(claim)
                        self._answer.claims.append(checked)
                        yield api.AskResponse(claim=checked)
                    case Finished():
                        for text in self._view.partial_notices():
                            yield self._notice(text)
                        yield api.AskResponse(answer=await self._whole(event))

    def _notice(self, text: str) -> api.AskResponse:
        self._answer.notices.append(text)
        return api.AskResponse(notice=text)

    def _delta(self, delta: Delta) -> api.AskResponse:
        if delta.choice == 0:
            self._texts.append(delta.text)
            self._thoughts.append(delta.reasoning)
        usage = _usage(self._run)
        if delta.reasoning:
            return api.AskResponse(reasoning=delta.reasoning, choice=delta.choice, usage=usage)
        tokens = _spelled(self._run, delta.scores)
        return api.AskResponse(text=delta.text, choice=delta.choice, tokens=tokens, usage=usage)

    async def _whole(self, finished: Finished) -> api.Answer:
        answer = api.Answer(
            text="".join(self._texts),
            reasoning="".join(self._thoughts),
            transcript=finished.transcript,
            unsupported=finished.completions[0].unsupported if finished.completions else [],
            finish_note=_FINISH_NOTES[finished.finish],
            **await _ending(finished, self._view, self._run),
        )
        answer.MergeFrom(self._answer)
        if self._run.modes.has_form and finished.finish is not Finish.LENGTH:
            answer.refusal = answer.finish_note
        if self._explain:
            for routed, timings in zip(answer.rounds, self._run.meter.rounds, strict=True):
                routed.timings.CopyFrom(api.RoundTimings(**vars(timings)))
        return answer


class GenerateWriter:
    def __init__(self, view: View | None, run: Run) -> None:
        self._view = view
        self._run = run

    async def messages(self, events: Stream[Event], notices: Sequence[str]) -> Stream[api.GenerateResponse]:
        async with aclosing(events):
            for text in notices:
                yield api.GenerateResponse(notice=text)
            async for event in events:
                match event:
                    case Delta():
                        yield api.GenerateResponse(delta=self._delta(event), usage=_usage(self._run))
                    case Called(choice, position, part):
                        delta = api.Delta(choice=choice, call=_call_message(position, part))
                        yield api.GenerateResponse(delta=delta, usage=_usage(self._run))
                    case Notice(text):
                        yield api.GenerateResponse(notice=text)
                    case Routed(selections):
                        yield api.GenerateResponse(round=round_of(selections))
                    case Finished():
                        yield api.GenerateResponse(completion=await self._whole(event))

    def _delta(self, delta: Delta) -> api.Delta:
        return api.Delta(
            token_ids=delta.token_ids,
            text=delta.text,
            choice=delta.choice,
            reasoning=delta.reasoning,
            tokens=_spelled(self._run, delta.scores),
        )

    async def _whole(self, finished: Finished) -> api.Completion:
        first = finished.completions[0]
        ending = await _ending(finished, self._view, self._run)
        return api.Completion(text=first.text, token_ids=first.token_ids, reasoning=first.reasoning, **ending)


async def search_message(view: View, found: Found, explain: bool) -> api.SearchResponse:
    passages = await view.passages([hit.number for hit in found.hits])
    hits = [hit for hit in found.hits if hit.number in passages]
    response = api.SearchResponse(
        hits=[api.SearchHit(score=hit.score, **_reference(passages[hit.number])) for hit in hits],
        notices=view.notices + view.partial_notices(),
        missing_shards=sorted(view.shards.missing),
    )
    if explain:
        routed = selection_of(0, found.routed)
        rounds = [round_of(selections) for selections in found.rounds]
        await _name_documents(view, _hits_in([routed, *(layer for each in rounds for layer in each.selections)]))
        response.rounds.extend(rounds)
        response.router_hits.extend(routed.hits)
    return response


def citation_message(passage: Passage) -> api.Citation:
    return api.Citation(**_reference(passage))


def _claim_message(claim: Claim) -> api.Claim:
    span = api.Span(start=claim.start, end=claim.start + len(claim.text))
    message = api.Claim(text=claim.text, span=span, unsupported=claim.unsupported)
    for passage, start, end in claim.sources:
        in_document = api.Span(start=passage.start + start, end=passage.start + end)
        message.sources.add(number=passage.number, text=passage.text[start:end], span=in_document)
    return message


def _reference(passage: Passage) -> dict[str, Any]:
    """The fields that a citation and a search's hit share."""
    place = passage.place
    return {
        "id": passage.document_id,
        "number": passage.number,
        "span": api.Span(start=passage.start, end=passage.start + len(passage.text)),
        "slide" if place.on_slide else "page": passage.page,
        "sheet": place.sheet,
        "headings": place.headings,
        "text": place.table_header + passage.text,
        "title": passage.title,
        "metadata": passage.metadata or None,
        "time": timestamp(passage.time),
    }


def _hits_in(selections: Sequence[api.Selection]) -> list[api.Hit]:
    return [hit for selection in selections for hit in selection.hits]


async def _name_documents(view: View, hits: Sequence[api.Hit | api.Candidate]) -> None:
    passages = await view.passages({hit.number for hit in hits})
    for hit in hits:
        hit.id = passages[hit.number].document_id if hit.number in passages else ""


async def _ending(finished: Finished, view: View | None, run: Run) -> dict[str, Any]:
    """The fields that an Answer and a Completion share."""
    has_prompt_scores = run.modes.prompt_logprobs is not None and run.prompt_ids
    return {
        "finish_reason": _FINISH_REASONS[finished.finish],
        "choices": [] if run.modes.plain else [_choice(run, completion) for completion in finished.completions],
        "calls": _calls_of(finished.completions[0]) if finished.completions else [],
        "stop_string": run.stop_string,
        "prompt": await asyncio.to_thread(_prompt_scores, run) if has_prompt_scores else None,
        "missing_shards": sorted(view.shards.missing) if view else [],
        "usage": _usage(run),
        "model_fingerprint": run.model.fingerprint.digest,
        "timings": api.Timings(**vars(run.meter.finish())),
    }


def _choice(run: Run, completion: Completion) -> api.Choice:
    """Its scores were given their text when they were streamed."""
    has_logprobs = run.modes.report.logprobs is not None
    return api.Choice(
        text=completion.text,
        reasoning=completion.reasoning,
        token_ids=completion.token_ids,
        finish_reason=_FINISH_REASONS[completion.finish],
        tokens=completion.scores,
        cumulative_logprob=sum(token.logprob for token in completion.scores) if has_logprobs else None,
        score=completion.beam_score,
        unsupported=completion.unsupported,
        calls=_calls_of(completion),
    )


def _calls_of(completion: Completion) -> list[api.ToolCall]:
    return list(starmap(_call_message, enumerate(completion.calls)))


def _call_message(index: int, call: Call) -> api.ToolCall:
    return api.ToolCall(index=index, **call._asdict())


def _prompt_scores(run: Run) -> api.PromptScores:
    tokens = _spelled(run, [api.ScoredToken(id=run.prompt_ids[0]), *run.prompt_scores][: len(run.prompt_ids)])
    if run.modes.prompt_hidden_states:  # A token's own state is the one that scored the next.
        for token, following in zip(tokens, run.prompt_scores, strict=True):
            token.hidden_state[:] = following.hidden_state
    logprobs = [token.logprob for token in tokens[1:]]
    loss = -sum(logprobs) / len(logprobs) if logprobs else None
    return api.PromptScores(tokens=tokens, loss=loss, text=run.model.tokenizer.decode([token.id for token in tokens]))


def _spelled(run: Run, tokens: Sequence[Scores]) -> Sequence[Scores]:
    """Gives the tokens and their alternatives their text, in place."""
    tokenizer = run.model.tokenizer
    for token in tokens:
        alike: list[api.ScoredToken | api.Alternative] = [token, *token.top]
        for each in alike:
            each.text = tokenizer.decode([each.id])
            each.utf8 = tokenizer.utf8(each.id)
    return tokens


def _usage(run: Run) -> api.Usage:
    return api.Usage(**vars(run.meter.usage))
