"""Joins the text of tokens that arrived together into one event, since a message costs more than a token."""

from contextlib import aclosing
from typing import TypeVar

from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server.gateway.answering.run import Run

Event = TypeVar("Event", api.AskResponse, api.GenerateResponse)


async def joined(events: Stream[Event], run: Run) -> Stream[Event]:
    held: Event | None = None
    async with aclosing(events):
        async for event in events:
            is_text = event.WhichOneof("event") in ("text", "delta")
            if held and not is_text:
                yield held
            elif held:
                event = _join(held, event)
            held = event if is_text and run.has_more else None
            if not held:
                yield event


def _join(first: Event, second: Event) -> Event:
    if isinstance(first, api.AskResponse):
        return api.AskResponse(text=first.text + second.text, usage=second.usage)
    first.delta.text += second.delta.text
    first.delta.token_ids.extend(second.delta.token_ids)
    first.usage.CopyFrom(second.usage)
    return first
