"""Finds the tool calls in an answer's text, and turns them into events of their own."""

import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import replace

from msa_core.rpc.services import Stream
from msa_server.gateway.answering.events import Called, Checked, Delta, Event, Finish, Finished, Notice
from msa_server.gateway.text.conversation import Call
from msa_server.gateway.text.tool_use import CallPart, CallReader, ToolUse


def with_calls(events: Stream[Event], use: ToolUse | None) -> Stream[Event]:
    return _Calls(use).events(events) if use else events


class _Calls:
    def __init__(self, use: ToolUse) -> None:
        # All are by choice.
        self._readers: defaultdict[int, CallReader] = defaultdict(lambda: CallReader(use))
        self._texts: defaultdict[int, list[str]] = defaultdict(list)
        self._calls: defaultdict[int, list[Call]] = defaultdict(list)

    async def events(self, events: Stream[Event]) -> Stream[Event]:
        async with aclosing(events):
            async for event in events:
                for each in self._in_place_of(event):
                    yield each

    def _in_place_of(self, event: Event) -> Iterator[Event]:
        match event:
            case Delta() if not event.reasoning:
                parts = list(self._readers[event.choice].feed(event.text))
                yield self._said(replace(event, text="".join(part for part in parts if isinstance(part, str))))
                yield from (self._called(event.choice, part) for part in parts if isinstance(part, CallPart))
            case Checked() | Notice() if self._calls[0]:
                pass  # They take the arguments for claims about the passages.
            case Finished():
                yield from (self._said(Delta(own.flush(), choice=choice)) for choice, own in self._readers.items())
                yield self._finished(event)
            case _:
                yield event

    def _said(self, delta: Delta) -> Delta:
        self._texts[delta.choice].append(delta.text)
        return delta

    def _called(self, choice: int, part: CallPart) -> Called:
        calls = self._calls[choice]
        if part.name:
            # Some templates take only ids of nine letters and digits.
            calls.append(Call(secrets.token_hex(5)[:9], part.name, ""))
            return Called(choice, len(calls) - 1, calls[-1])
        calls[-1] = calls[-1]._replace(arguments=calls[-1].arguments + part.arguments)
        return Called(choice, len(calls) - 1, Call("", "", part.arguments))

    def _finished(self, finished: Finished) -> Finished:
        for choice, completion in enumerate(finished.completions):
            completion.text = "".join(self._texts[choice])
            if calls := self._calls[choice]:
                completion.calls = calls
                completion.unsupported = []
                completion.finish = Finish.TOOL_CALLS if completion.finish is Finish.STOP else completion.finish
        return replace(finished, finish=finished.completions[0].finish) if self._calls[0] else finished
