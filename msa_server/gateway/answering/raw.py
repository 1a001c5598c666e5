"""Generate: one round on the caller's own prompt."""

import asyncio
import contextlib

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api, node
from msa_core.rpc.services import Stream
from msa_server import limits
from msa_server.gateway.answering.question import Question, turns_of
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.view import View
from msa_server.gateway.answering.writing import Writing
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.tokenizer import Piece, Tokens


async def generate(request: api.GenerateRequest, view: View | None, run: Run) -> Stream[api.GenerateResponse]:
    """`view` is of the request's `memory`, if it has one."""
    tokens = await asyncio.to_thread(_tokenize, run.model, request)
    prompt = node.Prompt(token_ids=tokens.ids)
    with contextlib.ExitStack() as stack:
        if view:
            stack.enter_context(view.pinned())
            if not view.bank.settings.pooled_kv:
                raise InvalidArgument(f"the bank {quoted(view.bank.name)} keeps no pooled K/V to attend to")
            prompt = await view.prompt(tokens.ids, _routing_indices(tokens, request.memory))
            if not view.routable:
                prompt.ClearField("memory")
                prompt.scope = view.bank.uuid
            for notice in view.notices:
                yield api.GenerateResponse(notice=notice)
        writing = Writing(run, stripped=False)
        async with run.generate(prompt) as generation:
            if request.HasField("memory"):
                yield api.GenerateResponse(round=generation.prefilled.round)
            async with contextlib.aclosing(writing.deltas(generation)) as deltas:
                async for delta in deltas:
                    yield api.GenerateResponse(delta=delta, usage=run.usage)
        yield api.GenerateResponse(completion=_completion(run, writing, view.missing_shards if view else set()))


def _completion(run: Run, writing: Writing, missing_shards: set[int]) -> api.Completion:
    first = writing.first.result
    return api.Completion(
        text=first.text,
        token_ids=first.token_ids,
        finish_reason=first.finish_reason,
        reasoning=first.reasoning,
        choices=writing.results,
        prompt=run.prompt_scores,
        usage=run.usage,
        timings=run.finish(),
        missing_shards=sorted(missing_shards),
    )


def _tokenize(model: ServedModel, request: api.GenerateRequest) -> Tokens:
    if request.HasField("token_ids"):
        model.checkpoint.require_positions(len(request.token_ids.ids))
        ids = list(request.token_ids.ids)
        tokens = Tokens(ids, [(index, index + 1) for index in range(len(ids))])
    elif request.HasField("chat"):
        if request.HasField("memory"):
            raise InvalidArgument("a chat can't have `memory`; Ask takes a conversation and answers from a bank")
        chat = Question(request.chat.message, system=request.chat.system, history=turns_of(request.chat.history))
        before, after = model.tokenizer.chat_frame(
            chat.system, chat.history, request.decoding.HasField("thinking_budget")
        )
        tokens = model.tokenizer.encode([*before, chat.text, *after])
    else:
        limits.require_short("the prompt", request.text, limits.PROMPT_CHARACTERS)
        tokenizer = model.tokenizer
        pieces: list[Piece] = tokenizer.parse(request.text) if request.parse_control_tokens else [request.text]
        if request.text and not request.HasField("memory") and pieces[:1] != tokenizer.opening:
            pieces = tokenizer.opening + pieces
        tokens = tokenizer.encode(pieces)
    model.checkpoint.require_tokens(tokens.ids)
    model.checkpoint.require_positions(len(tokens.ids))
    return tokens


def _routing_indices(tokens: Tokens, memory: api.Memory) -> list[int]:
    limits.require_between("the number of routing spans", len(memory.spans), 0, limits.SPANS)
    length = tokens.offsets[-1][1]
    for span in memory.spans:
        if not 0 <= span.start < span.end <= length:
            raise InvalidArgument(f"the routing span {span.start}:{span.end} isn't within the prompt's 0:{length}")
    return tokens.within([(span.start, span.end) for span in memory.spans] or [(0, length)])
