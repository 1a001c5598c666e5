"""Work on a few documents reads a few rows, however large the bank: no statement gets a plan that scans it."""

import contextlib

import pytest
from sqlalchemy import event

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.proto import api
from msa_server.gateway.catalog import (
    banks,
    deleting,
    dumps,
    erasing,
    history,
    labels,
    leases,
    listing,
    log,
    moving,
    naming,
    purging,
    reading,
    rebuilding,
    topology,
    writing,
)
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.catalog.banks import Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.dialects import EVERYTHING
from msa_server.gateway.catalog.filters import parse_filter
from msa_server.gateway.catalog.rows import Author, Draft
from msa_server.gateway.text.outline import Place
from tests.support import tiny

DOCUMENTS = 6000
# SQLite takes at least three instructions for a row, and PostgreSQL counts rows.
BUDGETS = {"sqlite": DOCUMENTS, "postgresql": DOCUMENTS // 4}
NOBODY = purging.Readers("gateway", None, 0.0)
FINGERPRINT, SETTINGS = Fingerprint.of(tiny.checkpoint()), BankSettings.defaults(tiny.checkpoint())


def split(*_):
    return [Draft("text", 0, None, Place(), 5, 1), Draft("more", 4, None, Place(), 5, 1)]


def documents(numbers, text="textmore", **metadata):
    return [
        api.Document(
            id=f"d{n}",
            text=text,
            source=f"s{n}",
            origin={"file": f"f{n}"},
            metadata={"n": n, "all": "same", **metadata},
        )
        for n in numbers
    ]


def load(db, name, count):
    bank = banks.create(db, name, FINGERPRINT, SETTINGS, Stage.SERVING)
    for first in range(0, count, 500):
        writing.put(db, bank, documents(range(first, min(count, first + 500))), split, Author())
    return show(db, bank)


def fill(db, statistics):
    """A large bank with a long history, beside small ones."""
    topology.declare(db, 2)
    load(db, "small", 3)
    load(db, "earlier", 200)
    if statistics == "stale":
        db.exec_driver_sql("ANALYZE")
    bank = load(db, "large", DOCUMENTS)
    deleting.by_ids(db, bank, [f"d{n}" for n in range(1000, 1200)])
    purging.purge(db, show(db, bank), NOBODY)
    if statistics == "fresh":
        db.exec_driver_sql("ANALYZE")


def show(db, bank):
    log.mark_visible(db, bank, banks.again(db, bank).version)
    return banks.again(db, bank)


def write_and_purge(db, bank):
    writing.preview(db, bank, documents([5, 6]))
    writing.put(db, bank, documents([DOCUMENTS + 1, 5], "othermore") + documents([6], tag="new"), split, Author())
    deleting.by_ids(db, bank, ["d5000", "d5001"])
    pending = banks.again(db, bank)
    log.pending(db, pending)
    log.tokens(db, pending, bank.version, pending.version)
    log.stretch(db, pending, [0, 1], log.Reach(bank.version, pending.version, 100))
    log.mark_failed(db, pending, {pending.next_number - 1: "why"})
    shown = show(db, bank)
    assert purging.is_due(db, shown) and purging.purgeable(db, 0.0) == {bank.uuid}
    assert purging.purge(db, shown, NOBODY) == 6


def read(db, bank):
    reading.visible_passages(db, bank, [3, 9000])
    reading.passages_of(db, bank, ["d5000"])
    reading.on_shards(db, bank, [3, 9000], [0])
    reading.document(db, bank, "d5000")
    reading.failed_passages(db)
    reading.failed_passages(db, bank)
    history.between(db, bank.uuid, 100, 200)
    naming.only_document(db, bank, None)
    reading.held_ids(db, bank, ["d5000"])
    labels.has_key(db, bank, "memory_of")
    deleting.banks_with_expired(db)
    deleting.some_expired(db, bank)
    deleting.by_filter(db, bank, parse_filter({"n": 4999}))


def list_pages(db, bank):
    listing.page(db, bank, 5000, most=5)


def filter_by_a_rare_value(db, bank):
    for filter in (
        {"n": 5000},
        {"n": {"$gt": 5990}},
        {"n": {"$in": [1, "a"]}},
        {"all": "other"},
        {"x": {"$exists": True}},
    ):
        labels.allowed(db, bank, parse_filter(filter))


def refresh_a_broad_filter(db, bank):
    filter = parse_filter({"all": "same", "n": {"$gt": 0}})
    earlier = labels.Allowed(b"\0", bank, history.mark_at(db, bank.uuid, bank.version))
    writing.put(db, bank, documents([DOCUMENTS + 1]) + documents([6], tag="new"), split, Author())
    labels.allowed(db, bank, filter, earlier)


def survey(db, bank):
    banks.heads(db)
    banks.every(db)
    banks.hold_documents(db)
    topology.read(db)
    purging.purgeable(db, 60.0)
    moving.under_way(db, bank)
    leases.claim(db, bank, "gateway")
    leases.set_reading(db, "gateway", {bank.uuid: 1})
    rebuilding.successor(db, bank)
    erasing.deleted_since(db, 0.0)


def handle_a_small_neighbour(db, _):
    small = banks.get(db, "small")
    dumps.dump(db, small, lambda record: None)
    reading.corpus_sources(db, small)
    naming.document_named_in(db, small, "d1", None)
    topology.drain(db, 1)
    moving.rebalance(db, small, level=True)
    successor = rebuilding.begin(db, small, FINGERPRINT, SETTINGS)
    rebuilding.advance(db, successor, split)
    banks.delete(db, "small")
    assert all(erasing.erase_some(db, uuid) for uuid in erasing.unerased(db))


def delete_the_bank(db, bank):
    banks.delete(db, bank.name)


@contextlib.contextmanager
def costs(db):
    """Yields each statement's cost by its text, including the reading of its rows."""
    raw, found, current = db.connection.driver_connection, {}, [None, 0]
    instructions = [0]

    def count():
        instructions[0] += 100

    def total():
        if db.dialect.name == "sqlite":
            return instructions[0]
        read = "pg_stat_get_xact_tuples_returned(oid)"
        return raw.execute(f"SELECT sum({read}) FROM pg_class WHERE relnamespace = 'public'::regnamespace").fetchone()[
            0
        ]

    def turn(_db, _cursor, statement, *_):
        now = total()
        if current[0]:
            found[current[0]] = max(found.get(current[0], 0), now - current[1])
        current[:] = statement, now

    if db.dialect.name == "sqlite":
        raw.set_progress_handler(count, 100)
    event.listen(db, "before_cursor_execute", turn)
    try:
        yield found
        turn(None, None, None)
    finally:
        event.remove(db, "before_cursor_execute", turn)
        if db.dialect.name == "sqlite":
            raw.set_progress_handler(None, 0)


@pytest.fixture(scope="module", params=["sqlite", "postgresql-stale", "postgresql-fresh"])
async def database(request, tmp_path_factory):
    """PostgreSQL's statistics are from before the large bank's load, or from after it."""
    kind, _, statistics = request.param.partition("-")
    location = (
        tmp_path_factory.mktemp("plans") / "catalog"
        if kind == "sqlite"
        else request.getfixturevalue("postgres").new_database()
    )
    with contextlib.closing(Database(location)) as database:
        await database.write(EVERYTHING, fill, statistics)
        yield database


async def costs_of(database, work):
    def measure(db):
        with db.begin_nested() as savepoint, costs(db) as found:
            work(db, banks.get(db, "large"))
            savepoint.rollback()
        return {" ".join(sql.split()): cost for sql, cost in found.items() if cost > BUDGETS[db.dialect.name]}

    return await database.write(EVERYTHING, measure)


@pytest.mark.parametrize(
    "work",
    [
        write_and_purge,
        read,
        list_pages,
        filter_by_a_rare_value,
        refresh_a_broad_filter,
        survey,
        handle_a_small_neighbour,
        delete_the_bank,
    ],
)
async def test_no_statement_reads_the_whole_bank(database, work):
    costly = await costs_of(database, work)
    assert not costly, "\n".join(f"{cost}: {sql[-330:]}" for sql, cost in costly.items())


async def test_one_that_does_is_noticed(database):
    assert await costs_of(database, lambda db, bank: labels.allowed(db, bank, parse_filter({"all": "same"})))
