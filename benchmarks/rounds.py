"""The work that a native checkpoint's later rounds save, counted on the tiny checkpoint's multi-round questions."""

import asyncio
import json

from benchmarks.serving import TINY, serving
from benchmarks.timing import report
from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_server.client.connection import connect
from msa_server.client.uploading import put_requests


async def measure(address: str) -> None:
    corpus = json.loads((TINY.parent / "corpus.json").read_bytes())
    cases = json.loads((TINY.parent / "goldens" / "interleave.json").read_bytes())["cases"]
    async with connect(address) as gateway:
        documents = (api.Document(id=str(id), text=text) for id, text in enumerate(corpus))
        await gateway.put_documents(stream_of(put_requests("", documents)))
        later = cached = 0
        for case in (case for case in cases if case["num_rounds"] > 1):
            await gateway.reset_cache(api.ResetCacheRequest())  # So that only a request's own rounds help it.
            answer = [event async for event in gateway.ask(api.AskRequest(question=case["question"]))][-1].answer
            assert answer.transcript == case["transcript"]
            later += answer.usage.prompt_tokens - 3 - len(case["rounds"][0]["input_ids"])
            cached += answer.usage.cached_tokens
        stats = await gateway.get_cache_stats(api.GetCacheStatsRequest())
    report(
        later_rounds_tokens=later,
        work_saved_percent=100 * cached / later,
        handoff_saved_percent=100 * stats.decode.prefix_cache_hit_rate,
        fetches_saved_percent=100 * stats.prefill.pooled_cache_hits / stats.prefill.pooled_cache_queries,
    )


if __name__ == "__main__":
    with serving(str(TINY)) as server:
        asyncio.run(measure(server.address))
