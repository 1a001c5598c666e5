"""Decoding with prompt lookup against without, on answers that quote their source and on others. int8 weights."""

import argparse
import asyncio
import time
from pathlib import Path

from benchmarks.serving import INT8, serving
from benchmarks.timing import SMOL, report
from msa_core.proto import api
from msa_server.client.connection import connect
from msa_server.services import Api

NOTES = Path(__file__).parent.parent / "examples" / "notes"
TOPICS = ["a lighthouse keeper", "why leaves change colour", "a good breakfast", "learning to swim", "a night train"]
# An answer quotes if this share of its words lie in runs of four that the prompt has too.
QUOTED_SHARE, RUN = 0.5, 4


def requests() -> list[api.GenerateRequest]:
    notes = [path.read_text(encoding="utf-8") for path in sorted(NOTES.rglob("*.*")) if path.suffix in (".md", ".txt")]
    tasks = ("What does this note say?", "Repeat this note word for word.")
    messages = [f"{note}\n\n{task}" for note in notes for task in tasks] + [f"Write about {t}." for t in TOPICS]
    return [api.GenerateRequest(chat={"message": message}, stopping={"max_tokens": 96}) for message in messages]


async def decode(gateway: Api, request: api.GenerateRequest) -> tuple[api.Completion, float]:
    """With the seconds from its first token to its last."""
    events = [(event, time.perf_counter()) async for event in gateway.generate(request)]
    return events[-1][0].completion, events[-1][1] - events[0][1]


def quotes(answer: str, prompt: str) -> bool:
    words, source = answer.split(), " ".join(prompt.split())
    starts = [start for start in range(len(words) - RUN + 1) if " ".join(words[start : start + RUN]) in source]
    return len({start + i for start in starts for i in range(RUN)}) >= QUOTED_SHARE * len(words)


async def measure(plain_address: str, guessing_address: str) -> None:
    rows: dict[bool, list[tuple[int, float, float]]] = {True: [], False: []}
    async with connect(plain_address) as plain, connect(guessing_address) as guessing:
        for request in requests():
            (expected, without), (completion, seconds) = [await decode(each, request) for each in (plain, guessing)]
            assert completion.token_ids == expected.token_ids
            rows[quotes(completion.text, request.chat.message)].append((len(completion.token_ids), without, seconds))
    for quoting, answers in rows.items():
        tokens, without, seconds = map(sum, zip(*answers, strict=True))
        rates = {"plain": tokens / without, "speculating": tokens / seconds}
        report(quoting=quoting, answers=len(answers), **rates, ratio=without / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--draft-model", help="measure what this adds to prompt lookup instead")
    arguments = parser.parse_args()
    model, draft = arguments.model, arguments.draft_model
    before, after = ([], [f"--draft-model={draft}"]) if draft else (["--no-speculation"], [])
    with serving(model, INT8, *before) as plain, serving(model, INT8, *after) as guessing:
        asyncio.run(measure(plain.address, guessing.address))


if __name__ == "__main__":
    main()
