"""Generate: one round on the caller's own prompt."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass

from msa_core.errors import InvalidArgument, quoted
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.events import Event, Finished, Notice, Routed
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.view import View
from msa_server.gateway.answering.writing import Writing
from msa_server.gateway.nodes.requests import Prompt
from msa_server.gateway.text.tokenizer import Piece, Tokenizer, Tokens


@dataclass(frozen=True)
class RawPrompt:
    # Text, token ids, or a chat.
    content: str | list[int] | Question
    parse_control_tokens: bool
    # The (start, end) of the parts that route, in characters of text or in token ids. None at all is the whole.
    spans: Sequence[tuple[int, int]]


async def generate(given: RawPrompt, view: View | None, run: Run) -> Stream[Event]:
    """`view` is the bank that the prompt attends to, if any."""
    content = given.content.flattened if isinstance(given.content, Question) else given.content
    if isinstance(content, str):
        # A control token's spelling is longer than the one token that it becomes.
        pieces = run.model.tokenizer.parse(content) if given.parse_control_tokens else [content]
        await run.model.require_within_context("the prompt", "".join(p for p in pieces if isinstance(p, str)))
    prompt = await run.model.text_work.run(lambda: _prompt(given, view, run), len(content))
    for notice in view.notices if view else ():
        yield Notice(notice)
    writing = Writing(run, stripped=False)
    async with run.generate(prompt) as generation, aclosing(writing.deltas(generation)) as deltas:
        if view:
            yield Routed(generation.prefilled.selections)
        async for delta in deltas:
            yield delta
    yield Finished(writing.first.completion.finish, completions=writing.completions)


def _prompt(given: RawPrompt, view: View | None, run: Run) -> Prompt:
    tokens = _tokenize(run.model.tokenizer, given, view is not None, run.modes.thinks)
    run.model.checkpoint.require_tokens(tokens.ids)
    run.model.checkpoint.require_positions(len(tokens.ids))
    return _with_memory(tokens, given.spans, view) if view else Prompt(tokens.ids)


def _tokenize(tokenizer: Tokenizer, given: RawPrompt, has_memory: bool, thinks: bool) -> Tokens:
    content = given.content
    if isinstance(content, list):
        return Tokens(content, [(index, index + 1) for index in range(len(content))])
    if isinstance(content, Question):
        before, after = tokenizer.chat_frame(content.system, content.history, thinks)
        return tokenizer.encode([*before, content.text, *after])
    pieces: list[Piece] = tokenizer.parse(content) if given.parse_control_tokens else [content]
    if content and not has_memory and pieces[:1] != tokenizer.opening:
        pieces = tokenizer.opening + pieces
    return tokenizer.encode(pieces)


def _with_memory(tokens: Tokens, spans: Sequence[tuple[int, int]], view: View) -> Prompt:
    if view.bank.settings.adapted:
        raise InvalidArgument(f"the bank {quoted(view.bank.name)} is adapted, so it has no pooled K/V; use Ask")
    _, length = tokens.offsets[-1]
    for start, end in spans:
        if not 0 <= start < end <= length:
            raise InvalidArgument(f"the routing span {start}:{end} isn't within the prompt's 0:{length}")
    return view.prompt(tokens.ids, tokens.within(list(spans) or [(0, length)]))
