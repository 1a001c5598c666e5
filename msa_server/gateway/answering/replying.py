"""An adapted model's reply to a prompt that holds passages, and the check of that reply against them."""

import asyncio
import re
from collections.abc import Sequence
from contextlib import aclosing

from msa_core.errors import quoted
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.events import Checked, Completion, Delta, Event, Finish, Finished, Notice
from msa_server.gateway.answering.run import Run
from msa_server.gateway.answering.writing import Writing
from msa_server.gateway.nodes.requests import Prompt
from msa_server.gateway.text.support import Claim, Evidence
from msa_server.gateway.text.templates import Passage

_DETAILS_NAMED = 3
# A limit may have cut it in two.
_LAST_WORD = re.compile(r"\S{1,64}\Z")


def prompt_of(parts: tuple[list[int], list[int]], bank_uuid: str) -> Prompt:
    """All before the last turn is the prefix."""
    prefix, token_ids = parts
    return Prompt(token_ids, prefix_ids=prefix, first_position=len(prefix), scope=bank_uuid)


async def own_words(text: str, finish: Finish, run: Run) -> Stream[Event]:
    """A reply that the model isn't asked for. It would break a constraint, so with one there is no text."""
    if not run.modes.constraint:
        yield Delta(text)
    yield Finished(finish)


async def checked_reply(prompt: Prompt, passages: Sequence[Passage], run: Run) -> Stream[Event]:
    writing = Writing(run, stripped=True)
    async with run.generate(prompt) as generation, aclosing(writing.deltas(generation)) as deltas:
        async for delta in deltas:
            yield delta

    first = writing.first
    claims = await asyncio.to_thread(_check, writing.completions, passages, run) if passages else []
    for claim in claims:
        yield Checked(claim)
    if unsupported := first.completion.unsupported:
        named = ", ".join(map(quoted, unsupported[:_DETAILS_NAMED]))
        yield Notice(f"this answer is unsupported: the passages that were read don't hold {named}")
    token_ids = [*prompt.prefix_ids, *prompt.token_ids, *first.opening, *first.completion.token_ids]
    yield Finished(first.completion.finish, run.model.tokenizer.decode(token_ids), writing.completions)


def _check(completions: Sequence[Completion], passages: Sequence[Passage], run: Run) -> list[Claim]:
    """Notes in each completion what is unsupported, and returns the first one's claims."""

    def is_ordinary(word: str) -> bool:
        """A vocabulary has common words whole in small letters, and names only with their capital."""
        return len(run.model.tokenizer.ids(f" {word.lower()}")) == 1

    evidence = Evidence(passages, is_ordinary)
    by_completion = []
    for completion in completions:
        text = _LAST_WORD.sub("", completion.text) if completion.finish is Finish.LENGTH else completion.text
        claims = evidence.check(text, quotes=not run.modes.constraint)
        completion.unsupported = list(dict.fromkeys(detail for claim in claims for detail in claim.unsupported))
        by_completion.append(claims)
    return by_completion[0]
