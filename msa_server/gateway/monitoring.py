"""What a gateway counts and logs of its requests. Where vLLM has a metric, ours has its name after `msa_`."""

import contextlib
import logging
import time
from collections.abc import Iterator
from contextvars import ContextVar

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from msa_core.errors import MsaError
from msa_core.rpc import deadlines

log = logging.getLogger(__name__)

_SECONDS = tuple(round(digit * 10.0**power, 6) for power in range(-3, 3) for digit in (1, 2.5, 5))
# Progress bars and the web page send these all the time.
_POLLS = ("ListBanks", "Status")
_OUR_FAULTS = ("INTERNAL", "UNAVAILABLE", "DATA_LOSS", "DEADLINE_EXCEEDED")

# What the log line of the current call is to say.
_FIELDS: ContextVar[dict[str, object] | None] = ContextVar("fields", default=None)

disable_created_metrics()  # type: ignore[no-untyped-call]


class Monitor:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def seconds(name: str, help: str) -> Histogram:
            return Histogram(f"msa_{name}_seconds", help, registry=registry, buckets=_SECONDS)

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"msa_{name}_total", help, labels, registry=registry)

        self.first_token = seconds("time_to_first_token", "From a request's arrival to the model's first token.")
        self.between_tokens = seconds("inter_token_latency", "Between a request's tokens, further rounds included.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts, over all rounds, cached or not.")
        self.generated_tokens = counter("generation_tokens", "Tokens generated and kept.")
        self.migrations = counter("migrations", "Moves of a generation to other nodes.")
        self._total = seconds("e2e_request_latency", "Of questions and generations that finished.")
        self._queue = seconds("request_queue_time", "Their wait for KV blocks and for a prefill node.")
        self._routing = seconds("routing_time", "Their wait for routing.")
        self._rounds = Histogram("msa_request_rounds", "Their rounds.", registry=registry, buckets=(1, 2, 3, 4, 6, 8))
        self._calls = counter("requests", "Calls of the API, over gRPC or HTTP, by how they ended.", "call", "code")

    def finished(self, total_seconds: float, queue_seconds: float, routing_seconds: float, rounds: int) -> None:
        self._total.observe(total_seconds)
        self._queue.observe(queue_seconds)
        self._routing.observe(routing_seconds)
        self._rounds.observe(rounds)

    @contextlib.contextmanager
    def calling(self, call: str, counted: bool = True) -> Iterator[None]:
        """Logs one line when the block ends, with all that was noted in it. An error's message never is logged."""
        began = time.perf_counter()
        fields: dict[str, object] = {"call": call}
        code = ""
        _FIELDS.set(fields)
        try:
            yield
            code = "OK"
        except Exception as error:
            code = (error if isinstance(error, MsaError) else MsaError).code.name
            raise
        finally:
            code = code or ("DEADLINE_EXCEEDED" if deadlines.has_passed() else "CANCELLED")
            if counted:
                self._calls.labels(call, code).inc()
            level = logging.DEBUG if call in _POLLS and code not in _OUR_FAULTS else logging.INFO
            ending = {"code": code, "seconds": round(time.perf_counter() - began, 4)}
            log.log(level, "a call ended", extra={"fields": fields | ending})


def note(**values: object) -> None:
    """For the log line of the current call, if there is one."""
    if (fields := _FIELDS.get()) is not None:
        fields.update(values)


def note_node(role: str, address: str) -> None:
    """A node that the current call uses."""
    if (fields := _FIELDS.get()) is not None:
        known = str(fields.get(f"{role}_nodes", "")).split(",")
        fields[f"{role}_nodes"] = ",".join(filter(None, dict.fromkeys([*known, address])))
