"""Amounts, spans of time and moments, as people type them."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

from msa_core.errors import InvalidArgument, quoted
from msa_server import limits
from msa_server.cli.options.flags import flag

_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_LARGEST = 2**62

Ttl = Annotated[str | None, flag("Delete them after so long: seconds, or such as 12h or 30d.", metavar="SPAN")]


def count_in(text: str, name: str) -> int:
    return round(_amount(text, name, _COUNTS, "500k or 100M"))


def bytes_in(text: str, name: str, bare: int = 1) -> int:
    """`bare` is the unit of a number that has none."""
    return round(_amount(text, name, _BYTES | {"": bare}, "24GB or 80GiB"))


def seconds_in(text: str, name: str) -> float:
    return _amount(text, name, _SECONDS, "90s, 12h or 30d")


def ttl_seconds(text: str) -> float:
    return limits.require_ttl(seconds_in(text, "--ttl"))


def moment_in(text: str, name: str) -> datetime:
    """A date or a time, in UTC unless it says otherwise, or else a span from now."""
    try:
        if "-" not in text:
            return datetime.now(UTC) + timedelta(seconds=seconds_in(text, name))
        moment = datetime.fromisoformat(text.strip())
    except (ValueError, OverflowError, InvalidArgument):
        examples = "2027-01-31, 2027-01-31T12:00Z or 90d"
        raise InvalidArgument(f"{name} takes a time such as {examples}, not {quoted(text)}") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _amount(text: str, name: str, units: dict[str, int], examples: str) -> float:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?(?:e[0-9]{1,2})?) ?([a-z]*)", text.strip().lower().replace("_", ""))
    if not match or match[2] not in units or float(match[1]) * units[match[2]] > _LARGEST:
        raise InvalidArgument(f"{name} takes an amount such as {examples}, not {quoted(text)}")
    return float(match[1]) * units[match[2]]
