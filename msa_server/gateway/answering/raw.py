"""Generate: one round on the caller's own prompt."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from msa_core.errors import InvalidArgument, quoted
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.events import Event, Finished, Notice, Routed
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.view import View
from msa_server.gateway.answering.writing import Writing
from msa_server.gateway.nodes.requests import Prompt
from msa_server.gateway.text.model import ServedModel
from msa_server.gateway.text.tokenizer import Piece, Tokens


@dataclass(frozen=True)
class RawPrompt:
    # Text, token ids, or a chat.
    content: str | list[int] | Question
    parse_control_tokens: bool
    # The (start, end) of the parts that route, in characters of text or in token ids. None at all is the whole.
    spans: Sequence[tuple[int, int]] = ()
    # Only its last so many tokens are kept. -1 is as many as leave room for the answer.
    truncation: int | None = None
    # Without what the tokenizer puts before any text.
    bare: bool = False

    @property
    def text(self) -> str:
        """Empty for token ids."""
        content = self.content.flattened if isinstance(self.content, Question) else self.content
        return content if isinstance(content, str) else ""


async def generate(given: RawPrompt, view: View | None, run: Run) -> Stream[Event]:
    """`view` is the bank that the prompt attends to, if any."""
    if given.truncation is None:
        # A control token's spelling is longer than the one token that it becomes.
        pieces = run.model.tokenizer.parse(given.text) if given.parse_control_tokens else [given.text]
        await run.model.require_within_context("the prompt", "".join(p for p in pieces if isinstance(p, str)))
    prompt = await run.model.text_work.run(lambda: _prompt(given, view, run), len(given.text))
    for notice in view.notices if view else ():
        yield Notice(notice)
    writing = Writing(run, stripped=False)
    async with run.generate(prompt) as generation, aclosing(writing.deltas(generation)) as deltas:
        if view:
            yield Routed(generation.prefilled.selections)
        async for delta in deltas:
            yield delta
    yield Finished(writing.first.completion.finish, completions=writing.completions)


def tokenize(model: ServedModel, given: RawPrompt, thinks: bool = False) -> Tokens:
    tokenizer, content = model.tokenizer, given.content
    if isinstance(content, list):
        return Tokens(content, [(index, index + 1) for index in range(len(content))])
    if isinstance(content, Question):
        return tokenizer.encode(model.templates.chat.chat(content.text, content.conversation, thinks))
    pieces: list[Piece] = tokenizer.parse(content) if given.parse_control_tokens else [content]
    if content and not given.bare and pieces[:1] != tokenizer.opening:
        pieces = tokenizer.opening + pieces
    return tokenizer.encode(pieces)


def _prompt(given: RawPrompt, view: View | None, run: Run) -> Prompt:
    checkpoint = run.model.checkpoint
    tokens = tokenize(run.model, replace(given, bare=view is not None), run.modes.thinks)
    if given.truncation:
        taken = run.modes.max_tokens + (view.prompt([], []).first_position if view else 0)
        kept = given.truncation if given.truncation > 0 else max(1, checkpoint.max_positions - taken)
        tokens = Tokens(tokens.ids[-kept:], tokens.offsets[-kept:])
    checkpoint.require_tokens(tokens.ids)
    checkpoint.require_positions(len(tokens.ids))
    if isinstance(given.content, Question):
        return Prompt(tokens.ids, images=run.model.templates.chat.located(tokens.ids, given.content.conversation))
    return _with_memory(tokens, given.spans, view) if view else Prompt(tokens.ids)


def _with_memory(tokens: Tokens, spans: Sequence[tuple[int, int]], view: View) -> Prompt:
    if view.bank.settings.adapted:
        raise InvalidArgument(f"the bank {quoted(view.bank.name)} is adapted, so it has no pooled K/V; use Ask")
    _, length = tokens.offsets[-1]
    for start, end in spans:
        if not 0 <= start < end <= length:
            raise InvalidArgument(f"the routing span {start}:{end} isn't within the prompt's 0:{length}")
    return view.prompt(tokens.ids, tokens.within(list(spans) or [(0, length)]))
