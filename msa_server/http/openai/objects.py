"""What the OpenAI API's stored objects share: their ids, lists and deletions."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

from fastapi import Query
from pydantic import BaseModel, Field

from msa_core.errors import quoted
from msa_server.http.failures import BadParameter

Object: TypeAlias = dict[str, Any]

DAY_SECONDS = 86_400


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def deleted(id: str, kind: str) -> Object:
    return {"id": id, "object": kind, "deleted": True}


class Paging(BaseModel):
    limit: int = Field(default=20, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None
    before: str | None = None
    # Only those with this status, or with this purpose.
    filter: str | None = None
    purpose: str | None = None

    def page_of(self, objects: Sequence[Object]) -> Object:
        """`objects` come oldest first."""
        ordered = list(objects if self.order == "asc" else reversed(objects))
        start = self._place(ordered, "after") + 1 if self.after else 0
        end = self._place(ordered, "before") if self.before else None
        wanted = [each for each in ordered[start:end] if self._wants(each)]
        data = wanted[-self.limit :] if self.before and not self.after else wanted[: self.limit]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(wanted) > len(data)}

    def _wants(self, each: Object) -> bool:
        return self.filter in (None, each.get("status")) and self.purpose in (None, each.get("purpose"))

    def _place(self, ordered: list[Object], cursor: str) -> int:
        ids, id = [each["id"] for each in ordered], getattr(self, cursor)
        if id in ids:
            return ids.index(id)
        # A caller that deletes each page as it goes names what is gone, and all that is left comes after it.
        if cursor == "after":
            return -1
        raise BadParameter(cursor, f"there is no {quoted(id)} in this list")


PagingQuery = Annotated[Paging, Query()]
