"""Requests and tokens by key, bank and day."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from msa_core.proto import api
from msa_server.gateway.catalog.schema import usage

SCOPE = "usage:"


class Account(NamedTuple):
    key: str
    day: str
    bank: str


class Counts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(self, other, strict=True)))


def record(db: Connection, gateway: str, totals: Mapping[Account, Counts]) -> None:
    """`totals` are all that this run of a gateway has counted on those accounts."""
    for account, counts in totals.items():
        names = account._asdict() | {"gateway": gateway}
        own = usage.update().where(*(usage.c[name] == value for name, value in names.items()))
        if not db.execute(own.values(counts._asdict())).rowcount:
            db.execute(usage.insert().values(names | counts._asdict()))


def tokens_since(db: Connection, key: str, day: str) -> int:
    tokens = func.sum(usage.c.prompt_tokens + usage.c.completion_tokens)
    return int(db.scalar(select(tokens).where(usage.c.key == key, usage.c.day >= day)) or 0)


def daily(db: Connection, request: api.ListUsageRequest) -> list[api.DailyUsage]:
    of = usage.c
    conditions = [
        (request.key, of.key == request.key),
        (request.bank, of.bank == request.bank),
        (request.since, of.day >= request.since),
        (request.until, of.day <= request.until),
    ]
    groups = (of.day, of.key, of.bank)
    query = select(*groups, *(func.sum(of[name]) for name in Counts._fields)).group_by(*groups).order_by(*groups)
    return [
        api.DailyUsage(day=day, key=key, bank=bank, **Counts(*map(int, sums))._asdict())
        for day, key, bank, *sums in db.execute(query.where(*(test for given, test in conditions if given)))
    ]
