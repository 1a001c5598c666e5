"""The node protocol as Python interfaces. proto/msa/node/v1/node.proto documents each call."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Protocol, TypeAlias, TypeVar

from google.protobuf.descriptor import MethodDescriptor

from msa_core.proto import node

Item = TypeVar("Item")
Stream: TypeAlias = AsyncGenerator[Item, None]

# Trailing metadata that carries the name of an MsaError's class to the caller.
ERROR_KEY = "msa-error"
# Tensors and routers travel in pieces of this size, well below gRPC's default limit of 4 MiB.
FRAME_BYTES = 1 << 20
# Our own ends accept more, so that one message can hold a long document.
MESSAGE_BYTES = 64 << 20


def python_name(method: MethodDescriptor) -> str:
    """`FitRouter` is served by `fit_router`."""
    return re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()


class NodeService(Protocol):
    async def info(self, request: node.InfoRequest) -> node.InfoResponse: ...


class MemoryService(Protocol):
    async def position(self, request: node.PositionRequest) -> node.PositionResponse: ...
    async def append(self, requests: AsyncIterator[node.AppendRequest]) -> node.AppendResponse: ...
    async def copy(self, request: node.CopyRequest) -> node.CopyResponse: ...
    def export(self, request: node.ExportRequest) -> Stream[node.ExportResponse]: ...
    async def compact(self, request: node.CompactRequest) -> node.CompactResponse: ...
    async def score(self, requests: AsyncIterator[node.ScoreRequest]) -> node.ScoreResponse: ...
    def fetch(self, request: node.FetchRequest) -> Stream[node.FetchResponse]: ...
    async def drop(self, request: node.DropRequest) -> node.DropResponse: ...


class PrefillService(Protocol):
    async def encode(self, request: node.EncodeRequest) -> node.EncodeResponse: ...
    async def route(self, request: node.RouteRequest) -> node.RouteResponse: ...
    def prefill(self, request: node.PrefillRequest) -> Stream[node.PrefillResponse]: ...
    def fit_router(self, request: node.FitRouterRequest) -> Stream[node.FitRouterResponse]: ...
    async def load_router(self, requests: AsyncIterator[node.LoadRouterRequest]) -> node.LoadRouterResponse: ...


class DecodeService(Protocol):
    def generate(self, requests: AsyncIterator[node.GenerateRequest]) -> Stream[node.GenerateResponse]: ...
