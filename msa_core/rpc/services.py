"""The node protocol as Python interfaces. proto/msa/node/v1/node.proto documents each call."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Protocol, TypeAlias, TypeVar

from google.protobuf.descriptor import MethodDescriptor

from msa_core.proto import node
from msa_core.transport.frames import FRAME_BYTES

Item = TypeVar("Item")
Stream: TypeAlias = AsyncGenerator[Item, None]

# The two shapes of a call. The request may itself be a stream.
Request = TypeVar("Request")
Response = TypeVar("Response")
SingleCall: TypeAlias = Callable[[Request], Coroutine[Any, Any, Response]]
StreamedCall: TypeAlias = Callable[[Request], Stream[Response]]

# Trailing metadata that carries the name of an MsaError's class to the caller.
ERROR_KEY = "msa-error"
# And how long to wait before trying again, which gRPC's own retries heed too.
RETRY_KEY = "grpc-retry-pushback-ms"
# Our own ends accept more than gRPC's default of 4 MiB, so that one message can hold a long document.
MESSAGE_BYTES = 64 << 20


def python_name(method: MethodDescriptor) -> str:
    """`FitRouter` is served by `fit_router`."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()


def pieces(data: bytes) -> Iterator[bytes]:
    return (data[start : start + FRAME_BYTES] for start in range(0, len(data), FRAME_BYTES))


class NodeService(Protocol):
    async def info(self, request: node.InfoRequest, /) -> node.InfoResponse: ...
    async def evict(self, request: node.EvictRequest, /) -> node.EvictResponse: ...


class MemoryService(Protocol):
    async def position(self, request: node.PositionRequest, /) -> node.PositionResponse: ...
    async def append(self, requests: AsyncIterator[node.AppendRequest], /) -> node.AppendResponse: ...
    async def copy(self, request: node.CopyRequest, /) -> node.CopyResponse: ...
    def export(self, request: node.ExportRequest, /) -> Stream[node.ExportResponse]: ...
    async def compact(self, request: node.CompactRequest, /) -> node.CompactResponse: ...
    async def score(self, requests: AsyncIterator[node.ScoreRequest], /) -> node.ScoreResponse: ...
    def fetch(self, request: node.FetchRequest, /) -> Stream[node.FetchResponse]: ...
    async def drop(self, request: node.DropRequest, /) -> node.DropResponse: ...


class PrefillService(Protocol):
    async def encode(self, request: node.EncodeRequest, /) -> node.EncodeResponse: ...
    async def route(self, request: node.RouteRequest, /) -> node.RouteResponse: ...
    async def warm(self, request: node.WarmRequest, /) -> node.WarmResponse: ...
    def prefill(self, request: node.PrefillRequest, /) -> Stream[node.PrefillResponse]: ...
    def fit_router(self, request: node.FitRouterRequest, /) -> Stream[node.FitRouterResponse]: ...
    def tune_router(self, request: node.TuneRouterRequest, /) -> Stream[node.TuneRouterResponse]: ...
    async def rerank(self, request: node.RerankRequest, /) -> node.RerankResponse: ...
    async def load_router(self, requests: AsyncIterator[node.LoadRouterRequest], /) -> node.LoadRouterResponse: ...


class DecodeService(Protocol):
    def generate(self, requests: AsyncIterator[node.GenerateRequest], /) -> Stream[node.GenerateResponse]: ...
    def feed(self, request: node.FeedRequest, /) -> Stream[node.FeedResponse]: ...
