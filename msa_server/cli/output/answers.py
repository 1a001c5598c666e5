"""Answers as they are printed for people."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import aclosing
from itertools import groupby

from msa_core.proto import api
from msa_server.cli.output.formats import duration, excerpt, plural
from msa_server.cli.output.tables import print_table
from msa_server.services import Api
from msa_server.terminal import safe, say

_STAGES = ("routing", "prefill", "decode")
# By finish reason, what the command's user can do about it.
_REMEDIES = {
    api.FINISH_REASON_NOTHING_RELEVANT: "; --min-relevance 0 asks it anyway",
    api.FINISH_REASON_LENGTH: " by --max-tokens or by the model's context",
    api.FINISH_REASON_MAX_ROUNDS: "; raise --max-rounds",
    api.FINISH_REASON_MAX_INJECTED_TOKENS: "; raise --max-injected-tokens",
}


async def stream_answer(gateway: Api, request: api.AskRequest) -> api.Answer:
    """Reasoning goes to standard error."""
    thinking = False
    # Notices that come once the text has begun would break its line.
    late: list[str] | None = None
    async with aclosing(gateway.ask(request)) as events:
        async for event in events:
            if event.notice and late is not None:
                late.append(event.notice)
            elif event.notice:
                say(f"note: {event.notice}")
            elif event.reasoning and not event.choice:
                print(safe(event.reasoning), end="", file=sys.stderr, flush=True)
                thinking = True
            elif event.text and not event.choice:
                print(end="\n\n" * thinking, file=sys.stderr)
                thinking = False
                late = late or []
                print(safe(event.text), end="", flush=True)
    print(end="\n" * thinking, file=sys.stderr)
    conclude(event.answer, late or ())
    return event.answer


def conclude(answer: api.Answer, notices: Iterable[str] = ()) -> None:
    """What follows an answer's text."""
    if answer.text:
        print(flush=True)
    for number, choice in enumerate(answer.choices[1:], 2):
        print(f"({number}) {safe(choice.text)}{' (unsupported)' * bool(choice.unsupported)}", flush=True)
    for notice in notices:
        say(f"note: {notice}")
    if answer.finish_note:
        say(f"note: {answer.finish_note}{_REMEDIES.get(answer.finish_reason, '')}")
    if answer.unsupported:
        print(f"Unsupported: {', '.join(map(excerpt, answer.unsupported))}. The model read:", flush=True)
    for citation in answer.citations:
        sentences = (each.text for claim in answer.claims for each in claim.sources if each.number == citation.number)
        print(f"  {source(citation, next(sentences, ''))}", flush=True)
    if any(routed.HasField("timings") for routed in answer.rounds):
        _explain(answer)


def source(passage: api.Citation | api.SearchHit, sentence: str = "") -> str:
    """It shows `sentence`, or else the passage's opening."""
    places = {"page": passage.page, "slide": passage.slide, "sheet": excerpt(passage.sheet)}
    place = "".join(f", {kind} {value}" for kind, value in places.items() if value)
    return f"[{passage.number}] {excerpt(passage.id)}{place}: {excerpt(sentence or passage.text, 70)}"


def _explain(answer: api.Answer) -> None:
    cited, usage, timings = {citation.number for citation in answer.citations}, answer.usage, answer.timings
    for index, routed in enumerate(answer.rounds, 1):
        stages = (f"{stage} {duration(getattr(routed.timings, f'{stage}_seconds'))}" for stage in _STAGES)
        print(f"\nRound {index}: {', '.join(stages)}")
        chosen: defaultdict[tuple[int, str], dict[int, float]] = defaultdict(dict)
        for selection in routed.selections:
            for hit in selection.hits:
                chosen[hit.number, hit.id][selection.layer] = hit.score
        print_table(
            ("passage", "document", "chosen by layers", "best score", "cited"),
            [
                (number, excerpt(id), _ranges(sorted(scores)), f"{max(scores.values()):.3f}", "yes" * (number in cited))
                for (number, id), scores in sorted(chosen.items(), key=lambda item: -max(item[1].values()))
            ],
        )
    print(
        f"\n{duration(timings.total_seconds)} in all, first token after {duration(timings.first_token_seconds)}; "
        f"{plural(usage.prompt_tokens, 'token')} in ({usage.cached_tokens:,} cached), {usage.completion_tokens:,} out",
        flush=True,
    )


def _ranges(numbers: list[int]) -> str:
    """As 0-2,4."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
