"""The requests of a run, each of which is checked."""

import asyncio
import contextlib
import json
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from benchmarks.chaos import ledger
from benchmarks.chaos.ledger import Ledger
from benchmarks.serving import TINY
from msa_core.errors import MsaError, NotFound, Unavailable
from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_server.services import Api

# Returns what was wrong with its result, if anything.
Request: TypeAlias = Callable[[Api], Awaitable[str]]

WRITERS = 3
HANG_SECONDS = 90
_DOCUMENTS_PER_WRITER = 3
_CANCELLED_SHARE = 0.05


class Callers:
    def __init__(self, gateways: list[Api], chance: random.Random) -> None:
        self.tally: Counter[str] = Counter()
        self.slowest = 0.0
        # Odd while a gateway or the catalog is away. Only a request that overlaps such a time may be sent again.
        self.outages = 0
        self._gateways = gateways
        self._chance = chance
        self._owned = [[f"w{writer}d{n}" for n in range(_DOCUMENTS_PER_WRITER)] for writer in range(WRITERS)]
        self._ledger = Ledger(id for ids in self._owned for id in ids)
        self._cases = json.loads((TINY.parent / "goldens" / "interleave.json").read_bytes())["cases"]
        # From before any fault: sampled transcripts by (question, seed), and rankings by question.
        self._sampled: dict[tuple[str, int], str] = {}
        self._rankings: dict[str, dict[int, float]] = {}

    async def prepare(self) -> None:
        gateway = self._gateways[0]
        corpus = json.loads((TINY.parent / "corpus.json").read_bytes())
        documents = [api.Document(id=str(index), text=text) for index, text in enumerate(corpus)]
        await gateway.put_documents(stream_of([api.PutDocumentsRequest(documents=documents)]))
        await gateway.create_bank(api.CreateBankRequest(name=ledger.BANK, settings=ledger.SETTINGS))
        for seed, case in enumerate(self._cases[:8]):
            question = case["question"]
            self._sampled[question, seed] = (await self._ask(gateway, question, **_sampling(seed))).transcript
            self._rankings[question] = await _ranking(gateway, question)

    async def read(self, heavy_share: float) -> None:
        """One request. `heavy_share` of them are whole answers, which cost far more than the others."""
        light = {
            self._sampled_answer: 2,
            self._cite_ledger: 1,
            self._search_corpus: 12,
            self._search_ledger: 12,
            self._list_ledger: 3,
            self._get_from_ledger: 70,
        }
        [request] = self._chance.choices(list(light), list(light.values()))
        request = self._whole_answer if self._chance.random() < heavy_share else request
        await self._send(request, self._chance.uniform(0, 0.2) if self._chance.random() < _CANCELLED_SHARE else None)

    async def write(self, writer: int) -> None:
        id = self._chance.choice(self._owned[writer])
        deletes = self._ledger.exists(id) and self._chance.random() < 0.3
        edition = self._ledger.begin(id, deletes)
        attempts = 0

        async def put(gateway: Api, *documents: api.Document) -> str:
            await gateway.put_documents(stream_of([api.PutDocumentsRequest(bank=ledger.BANK, documents=documents)]))
            self._ledger.acknowledge(id)
            return ""

        async def replace(gateway: Api) -> str:
            return await put(gateway, api.Document(id=id, text=ledger.text_of(id, edition)))

        async def delete(gateway: Api) -> str:
            nonlocal attempts
            attempts += 1
            try:
                await gateway.delete_documents(api.DeleteDocumentsRequest(bank=ledger.BANK, ids=[id]))
            except NotFound:
                # An earlier attempt may have done it. An empty put then waits until that is visible.
                return await put(gateway) if attempts > 1 else f"{id} was lost"
            self._ledger.acknowledge(id)
            return ""

        await self._send(delete if deletes else replace)

    async def check_ledger(self) -> None:
        """Once the writers have stopped."""
        await self._send(self._search_ledger)
        await self._send(self._list_ledger)

    async def _send(self, request: Request, cancel_after: float | None = None) -> None:
        self.tally["sent"] += 1
        began = time.monotonic()
        try:
            async with asyncio.timeout(HANG_SECONDS if cancel_after is None else cancel_after):
                fault = await self._outlast_outages(request)
            outcome = "wrong" if fault else "right"
        except TimeoutError:
            outcome, fault = ("hung", "no end") if cancel_after is None else ("cancelled", "")
        except MsaError as error:
            outcome, fault = "failed", str(error)
        self.tally.update([outcome, request.__name__.strip("_")])
        self.slowest = max(self.slowest, time.monotonic() - began)
        if fault:
            print(f"{time.strftime('%X')} {outcome}: {request.__name__}: {fault}", flush=True)

    async def _outlast_outages(self, request: Request) -> str:
        while True:
            outages = self.outages
            try:
                return await request(self._chance.choice(self._gateways))
            except Unavailable:
                if outages == self.outages and outages % 2 == 0:
                    raise
            self.tally["retries_in_outages"] += 1
            await asyncio.sleep(0.1)

    async def _whole_answer(self, gateway: Api) -> str:
        case = self._chance.choice(self._cases)
        answer = await self._ask(gateway, case["question"])
        return "" if answer.transcript == case["transcript"] else "it isn't the reference's transcript"

    async def _sampled_answer(self, gateway: Api) -> str:
        (question, seed), expected = self._chance.choice(list(self._sampled.items()))
        answer = await self._ask(gateway, question, **_sampling(seed))
        return "" if answer.transcript == expected else "the same seed gave another transcript"

    async def _cite_ledger(self, gateway: Api) -> str:
        began = self._ledger.moment()
        answer = await self._ask(gateway, "Which edition?", bank=ledger.BANK, explain=True, stopping={"max_tokens": 4})
        attended = [hit.id for each in answer.rounds for layer in each.selections for hit in layer.hits]
        return self._ledger.fault_in_mention(began, [*attended, *(citation.id for citation in answer.citations)])

    async def _search_corpus(self, gateway: Api) -> str:
        question, expected = self._chance.choice(list(self._rankings.items()))
        found = await _ranking(gateway, question)
        is_same = found.keys() == expected.keys() and all(abs(found[n] - expected[n]) < 1e-3 for n in found)
        return "" if is_same else "the ranking has changed"

    async def _search_ledger(self, gateway: Api) -> str:
        began = self._ledger.moment()
        hits = (await gateway.search(api.SearchRequest(bank=ledger.BANK, question="edition", limit=128))).hits
        in_order = sorted(hits, key=lambda hit: hit.number)
        return self._ledger.fault_in_whole(began, ((hit.id, hit.text) for hit in in_order))

    async def _list_ledger(self, gateway: Api) -> str:
        began = self._ledger.moment()
        pages = gateway.list_documents(api.ListDocumentsRequest(bank=ledger.BANK))
        return self._ledger.fault_in_whole(began, [(d.id, d.text) async for page in pages for d in page.documents])

    async def _get_from_ledger(self, gateway: Api) -> str:
        id, began, text = self._chance.choice(self._chance.choice(self._owned)), self._ledger.moment(), ""
        with contextlib.suppress(NotFound):
            text = (await gateway.get_document(api.GetDocumentRequest(bank=ledger.BANK, id=id))).document.text
        return self._ledger.fault_in_document(began, id, text)

    async def _ask(self, gateway: Api, question: str, **fields: Any) -> api.Answer:
        """If the stream's text isn't the answer's, the answer has no transcript."""
        async with contextlib.aclosing(gateway.ask(api.AskRequest(question=question, **fields))) as stream:
            events = [event async for event in stream]
        answer = events[-1].answer
        self.tally["moves"] += answer.usage.moves
        if answer.text != "".join(event.text for event in events):
            answer.ClearField("transcript")
        return answer


def _sampling(seed: int) -> dict[str, Any]:
    return {"sampling": {"temperature": 1.5, "seed": seed}, "stopping": {"max_tokens": 12}}


async def _ranking(gateway: Api, question: str) -> dict[int, float]:
    return {hit.number: hit.score for hit in (await gateway.search(api.SearchRequest(question=question, limit=4))).hits}
