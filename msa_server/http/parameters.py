"""Keeps a REST request from meaning what its sender didn't, through an ignored parameter or through its path."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import get_args, get_origin, get_type_hints
from urllib.parse import unquote

from fastapi import Request, UploadFile
from starlette.convertors import PathConvertor, register_url_convertor

from msa_core.errors import InvalidArgument, Mismatch, quoted
from msa_server.gateway.catalog import reading
from msa_server.gateway.catalog.database import Database
from msa_server.http.failures import BadParameter

# /v1/banks/BANK
_SLASHES_BEFORE_BANK = 3
_type_hints = lru_cache(256)(get_type_hints)


class _AnyText(PathConvertor):
    """Starlette's own leaves out a line break at the end, and so would take one id for another."""

    regex = "(?s:.*)"


register_url_convertor("text", _AnyText())


async def require_known_parameters(request: Request) -> None:
    """A dependency for routes. A misspelt filter that was ignored would widen what a caller lists, and then deletes."""
    route = request.scope["route"]
    hints = _type_hints(route.endpoint)
    query = {field.name: hints[field.name] for field in route.dependant.query_params}
    _require_known(request.query_params.multi_items(), query)
    if request.headers.get("content-type", "").startswith("multipart/"):
        form = {field.name: hints[field.name] for field in route.dependant.body_params}
        _require_known((await request.form()).multi_items(), form)
    bank = request.scope["raw_path"].split(b"/")[_SLASHES_BEFORE_BANK:][:1]
    if any(b"%2f" in name.lower() for name in bank):
        raise InvalidArgument("a bank's name can't hold a slash")


def file_name_of(part: UploadFile) -> str:
    """Browsers and curl write a quotation mark or a line break in it as they would in a URL, and nothing else so."""
    return re.sub("%(22|0D|0A)", lambda match: unquote(match[0]), part.filename or "")


async def require_bank_is_meant(catalog: Database, bank: str) -> None:
    """Some clients turn the path of a document such as `..` into that of a bank before they send it."""
    for holder, id in await catalog.read(reading.ids_with_two_dots):
        if posixpath.normpath(f"/v1/banks/{holder}/documents/{id}") == f"/v1/banks/{bank}":
            raise Mismatch(
                "a document's id has `..` in it, so this may be that document's path; "
                "delete a document with /documents?id=ID, or the whole bank with ?force=true"
            )


def _require_known(given: Iterable[tuple[str, object]], known: Mapping[str, object]) -> None:
    seen = set()
    for name, _ in given:
        if name not in known:
            takes = ", ".join(known) or "none"
            raise BadParameter(name, f"{quoted(name)} isn't a parameter here; this route takes {takes}")
        if name in seen and not any(get_origin(kind) is list for kind in (known[name], *get_args(known[name]))):
            raise BadParameter(name, f"{quoted(name)} is given twice")
        seen.add(name)
