"""Follows a request from process to process, by W3C trace context.

Its request id is the one that its caller gave, which only the gateway knows, or else its trace id.

Work may be for several requests at once, as a prefill batch is. It then has a span in each one's
trace. Without an exporter only the ids travel, and OpenTelemetry is never imported.
"""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeAlias

from msa_core.errors import InvalidArgument, MsaError, Unsupported, quoted

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

Attributes: TypeAlias = dict[str, float]

HEADER = "traceparent"
# Between nodes, with commas: gRPC keeps only one `traceparent` of a call.
NODE_HEADER = "msa-traceparents"
REQUEST_ID_HEADER = "x-request-id"
# The traceparent of each request that this task works for.
PARENTS: ContextVar[tuple[str, ...]] = ContextVar("parents", default=())
_GIVEN_ID: ContextVar[str] = ContextVar("given_id", default="")
# Nothing else may reach a log or a header.
_SAFE_ID = re.compile(r"[!-~]{1,200}")

# More wouldn't fit gRPC's metadata. A larger batch's further requests lack only their memory nodes' spans.
_MOST_PARENTS = 32
_PARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_EXPORT_MILLISECONDS, _EXPORT_TIMEOUT_SECONDS = 1000, 2

_provider: "TracerProvider | None" = None


def export_to(endpoint: str, role: str) -> None:
    """Over OTLP/HTTP. Sampling and the rest follow the standard OTEL_* variables."""
    global _provider
    if not endpoint.startswith(("http://", "https://")):
        raise InvalidArgument(f"--otlp-endpoint takes a URL such as http://127.0.0.1:4318, not {quoted(endpoint)}")
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise Unsupported("--otlp-endpoint needs the `tracing` extra") from None
    url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    exporter = OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT_SECONDS)
    _provider = TracerProvider(resource=Resource.create({"service.name": f"msa-{role}"}))
    _provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=_EXPORT_MILLISECONDS))


def parents_of(headers: Iterable[str]) -> tuple[str, ...]:
    """Those that are well formed, so that nothing else reaches a log."""
    return tuple(dict.fromkeys(header for header in headers if _PARENT.fullmatch(header)))[:_MOST_PARENTS]


def keep_request_id(given: str) -> None:
    """For the whole of a task."""
    _GIVEN_ID.set(given if _SAFE_ID.fullmatch(given) else "")


def request_id() -> str:
    return _GIVEN_ID.get() or trace_id()


def trace_id() -> str:
    """Empty outside a request, and with commas for several."""
    return ",".join(dict.fromkeys(parent[3:35] for parent in PARENTS.get()))


@contextlib.contextmanager
def span(name: str, parents: tuple[str, ...], begins: bool = False) -> Iterator[Callable[[Attributes], None]]:
    """For the whole of a task. Without parents it `begins` a request, or else is no part of any.

    What it yields gives it attributes.
    """
    attributes: Attributes = {}
    with contextlib.ExitStack() as stack:
        wanted = parents or ("",) * begins
        if _provider:
            own = tuple(stack.enter_context(_recorded(_provider, name, parent, attributes)) for parent in wanted)
        else:
            own = tuple(parent or f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-00" for parent in wanted)
        stack.callback(PARENTS.reset, PARENTS.set(own))
        yield attributes.update


@contextlib.contextmanager
def _recorded(provider: "TracerProvider", name: str, parent: str, attributes: Attributes) -> Iterator[str]:
    from opentelemetry.trace import SpanKind, StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context = TraceContextTextMapPropagator().extract({HEADER: parent})
    kind = SpanKind.SERVER if "/" in name else SpanKind.INTERNAL
    started = provider.get_tracer("msa-server").start_span(name, context, kind)
    ids = started.get_span_context()
    try:
        yield f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"
    except Exception as error:  # Without its message, which may quote a question.
        started.set_status(StatusCode.ERROR, (error if isinstance(error, MsaError) else MsaError).code.name)
        raise
    finally:
        started.set_attributes(attributes)
        started.end()
