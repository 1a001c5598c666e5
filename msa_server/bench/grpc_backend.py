"""Load on a gateway, over gRPC or embedded."""

from contextlib import aclosing
from dataclasses import dataclass

from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_server.bench.outcome import Outcome, now
from msa_server.services import Api


@dataclass
class GrpcBackend:
    gateway: Api
    bank: str
    # Without it, prompts go to Generate as they are.
    memory: bool
    ignore_eos: bool
    temperature: float = 0.0
    name: str = "grpc"

    async def model(self) -> str:
        return (await self.gateway.status(api.StatusRequest())).model

    async def count_tokens(self, text: str) -> int:
        return len((await self.gateway.tokenize(api.TokenizeRequest(text=text, bare=True))).token_ids)

    async def ask(self, outcome: Outcome) -> None:
        work, sampling = outcome.work, api.Sampling(temperature=self.temperature)
        stopping = api.Stopping(max_tokens=work.max_tokens, ignore_eos=self.ignore_eos)
        ask = api.AskRequest(question=work.text, bank=self.bank, sampling=sampling, stopping=stopping)
        ask.decoding.show_retrieval = True
        ask.routing.min_relevance = 0  # A question that is declined is no load.
        events = (
            self.gateway.ask(ask)
            if self.memory
            else self.gateway.generate(api.GenerateRequest(text=work.text, sampling=sampling, stopping=stopping))
        )
        async with aclosing(events):
            async for event in events:
                if event.HasField("usage"):
                    outcome.arrivals.append(now())
                    if len(outcome.arrivals) == 1:
                        outcome.first_tokens = event.usage.completion_tokens
        result = event.answer if isinstance(event, api.AskResponse) else event.completion
        outcome.input_tokens, outcome.output_tokens = result.usage.prompt_tokens, result.usage.completion_tokens
        timings = result.timings
        outcome.stages = {
            "queue": timings.queue_seconds,
            "routing": timings.routing_seconds,
            "prefill": timings.prefill_seconds - timings.queue_seconds - timings.routing_seconds,
            "decode": timings.decode_seconds,
        }
        outcome.handoff_bytes = timings.handoff_bytes
        outcome.handoff_seconds = timings.handoff_seconds
        outcome.handoff_overlapped_seconds = timings.handoff_overlapped_seconds

    async def write(self, id: str, text: str) -> None:
        request = api.PutDocumentsRequest(bank=self.bank, documents=[api.Document(id=id, text=text)])
        await self.gateway.put_documents(stream_of([request]))

    async def delete(self, id: str) -> None:
        await self.gateway.delete_documents(api.DeleteDocumentsRequest(bank=self.bank, ids=[id]))
