"""Keeps other sites in a user's browser away from a server that the browser can reach."""

import ipaddress
from collections.abc import Collection

from starlette.datastructures import Headers

from msa_core.errors import PermissionDenied, quoted


def require_same_origin(headers: Headers) -> None:
    """Browsers say where a request comes from. Other clients say nothing, and pass."""
    if (site := headers.get("sec-fetch-site")) is not None:
        ours = site in ("same-origin", "none")
    else:  # That header is sent only to HTTPS and to localhost.
        ours = "origin" not in headers or headers["origin"].partition("://")[2] == headers.get("host")
    if not ours:
        raise PermissionDenied("pages of other sites may not use this server")


def require_own_name(headers: Headers, allowed: Collection[str]) -> None:
    """A site can point its own name at this machine, and its pages are then of our origin (DNS rebinding).

    No site can own an address, a name without dots, or one under localhost.
    """
    host = headers.get("host", "").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if "." not in name or name.endswith(".localhost") or name in allowed:
        return
    try:
        ipaddress.ip_address(name)
    except ValueError:
        raise PermissionDenied(
            f"a server without keys answers to the name {quoted(name)} only if --http-host gives it"
        ) from None
