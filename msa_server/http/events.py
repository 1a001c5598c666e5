"""Server-sent events."""

import json
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from msa_core.rpc.services import Stream

# For OpenAPI: a route's other kind of success.
STREAMED: dict[int | str, dict[str, object]] = {200: {"content": {"text/event-stream": {}}}}
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


def event(data: object, name: str = "") -> bytes:
    """JSON in ASCII has no line break of any kind, so no text can begin an event of its own."""
    return (f"event: {name}\n" * bool(name) + f"data: {json.dumps(data, default=asdict)}\n\n").encode()


class EventStream(Response):
    """Its headers wait for the first event, so that an early failure still has its own status."""

    def __init__(self, events: Stream[bytes]) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events) as events:
            first = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for body in events:
                await send({"type": "http.response.body", "body": body, "more_body": True})
        await send({"type": "http.response.body"})


async def named_by_type(objects: Stream[dict[str, Any]]) -> Stream[bytes]:
    async with aclosing(objects):
        async for each in objects:
            yield event(each, each["type"])
