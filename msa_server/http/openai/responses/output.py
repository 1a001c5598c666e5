"""Pieces as the events of a response. The last event holds the whole."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing
from typing import Any

from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_server.client.results import Citation, Claim
from msa_server.http.openai import logprobs
from msa_server.http.openai.objects import Object, new_id
from msa_server.http.openai.pieces import Piece, Pieces
from msa_server.http.openai.sources import file_of
from msa_server.http.openai.store_routes import result_in

Events = Iterator[Object]


class Output:
    def __init__(self, head: Object, query: str | None, with_results: bool) -> None:
        """`head` is the response without its output. With a `query`, the output begins with a search for it."""
        self._head = head
        self._query = query
        self._with_results = with_results
        self._items: list[Object] = []
        # The last item, while more of it may come.
        self._open: Object | None = None

    async def events(self, pieces: Pieces) -> Stream[Object]:
        """Each must be sent before the next is asked for, because they share the items. The first waits for a piece."""
        number = 0
        async with aclosing(pieces):
            async for piece in pieces:
                for event in self._events_of(piece, is_first=not number):
                    yield event | {"sequence_number": number}
                    number += 1

    def _events_of(self, piece: Piece, is_first: bool) -> Events:
        if is_first:
            for stage in ("created", "in_progress"):
                yield {"type": f"response.{stage}", "response": self._head | {"status": "in_progress", "output": []}}
            yield from self._search() if self._query is not None else ()
        if piece.reasoning:
            yield from self._add_text("reasoning", "reasoning_text", piece.reasoning)
        if piece.text:
            scores = logprobs.for_chat(piece.tokens)["content"]
            yield from self._add_text("message", "output_text", piece.text, logprobs=scores)
        if piece.refusal:
            yield from self._add_text("message", "refusal", piece.refusal)
        for call in piece.calls:
            yield from self._add_call(call)
        if piece.finish_reason:
            yield from self._end(piece)

    def _search(self) -> Events:
        yield from self._begin({"id": new_id("fs_"), "type": "file_search_call", "queries": [self._query]})
        for stage in ("in_progress", "searching", "completed"):
            yield self._event(f"file_search_call.{stage}")
        yield from self._close()

    def _add_text(self, item_type: str, part_type: str, text: str, **more: list[Object]) -> Events:
        key = _key_of(part_type)
        if not self._open or [part["type"] for part in self._open.get("content", ())] != [part_type]:
            own: Object = {"role": "assistant"} if item_type == "message" else {"summary": []}
            id = new_id("msg_" if item_type == "message" else "rs_")
            yield from self._begin({"id": id, "type": item_type, "content": [], **own})
            part: Object = {"type": part_type, key: ""}
            part |= {"annotations": [], "logprobs": []} if part_type == "output_text" else {}
            self._items[-1]["content"].append(part)
            yield self._event("content_part.added", content_index=0, part=part)
        [part] = self._items[-1]["content"]
        part[key] += text
        for name, values in more.items():
            part[name] += values
        yield self._event(f"{part_type}.delta", content_index=0, delta=text, **more)

    def _add_call(self, call: api.ToolCall) -> Events:
        if call.name:
            item = {"id": new_id("fc_"), "type": "function_call", "call_id": call.id, "name": call.name}
            yield from self._begin(item | {"arguments": ""})
        if call.arguments:
            self._items[-1]["arguments"] += call.arguments
            yield self._event("function_call_arguments.delta", delta=call.arguments)

    def _end(self, piece: Piece) -> Events:
        citations = piece.extra["citations"]
        for part in self._open.get("content", ()) if self._open else ():
            if part["type"] == "output_text":
                for index, annotation in enumerate(
                    _annotations(part["text"], citations, piece.extra.get("claims", ()))
                ):
                    part["annotations"].append(annotation)
                    place = {"content_index": 0, "annotation_index": index}
                    yield self._event("output_text.annotation.added", annotation=annotation, **place)
        status = "incomplete" if piece.finish_reason == "length" else "completed"
        yield from self._close(status)
        if self._query is not None and self._with_results:
            self._items[0]["results"] = [result_in(cited) | {"text": cited.text} for cited in citations]
        whole = {"status": status, "output": self._items, "usage": _usage(piece.usage)}
        whole |= {"incomplete_details": {"reason": "max_output_tokens"}} if status == "incomplete" else {}
        yield {"type": f"response.{status}", "response": self._head | whole | {"notices": piece.extra["notices"]}}

    def _begin(self, item: Object) -> Events:
        yield from self._close()
        self._open = item | {"status": "in_progress"}
        self._items.append(self._open)
        yield self._event("output_item.added", item=self._open)

    def _close(self, status: str = "completed") -> Events:
        if not (item := self._open):
            return
        for part in item.get("content", ()):
            whole = {name: part[name] for name in (_key_of(part["type"]), "logprobs") if name in part}
            yield self._event(f"{part['type']}.done", content_index=0, **whole)
            yield self._event("content_part.done", content_index=0, part=part)
        if item["type"] == "function_call":
            yield self._event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        item["status"] = status
        yield self._event("output_item.done", item=item)
        self._open = None

    def _event(self, kind: str, **fields: Any) -> Object:
        """About the last item."""
        about = {} if "item" in fields else {"item_id": self._items[-1]["id"]}
        return {"type": f"response.{kind}", "output_index": len(self._items) - 1, **about, **fields}


def _key_of(part_type: str) -> str:
    return "refusal" if part_type == "refusal" else "text"


def _annotations(text: str, citations: Sequence[Citation], claims: Sequence[Claim]) -> list[Object]:
    """After each sentence, the files that support it. If none is known to, all that were read come at the end."""
    files = {cited.number: file_of(cited) for cited in citations}
    placed = [(claim.span.end, files[source.number]) for claim in claims for source in claim.sources]
    return [
        {"type": "file_citation", "index": index, "file_id": file_id, "filename": filename}
        for index, (file_id, filename) in dict.fromkeys(placed or [(len(text), file) for file in files.values()])
    ]


def _usage(usage: api.Usage) -> Object:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
