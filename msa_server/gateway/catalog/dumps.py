"""A bank's rows as a snapshot's records, and back."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

from sqlalchemy import Connection, bindparam, select

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import AlreadyExists, Corrupt, quoted
from msa_core.proto import snapshot
from msa_server.gateway.catalog import banks, leases, listing, model_change, purging, reading, rebuilding
from msa_server.gateway.catalog.appending import Appender
from msa_server.gateway.catalog.bank_settings import BankSettings
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.rows import Author, Draft, Rows, outline_of, place_in
from msa_server.gateway.catalog.schema import IS_LIVE, passages

# The shard of a restored passage until it is logged.
_UNPLACED = -1
_PASSAGES_PER_STEP = 4096


def dump(db: Connection, bank: Bank, write: Callable[[snapshot.Record], object]) -> dict[int, int]:
    """Writes the header and the documents. Returns each passage's chunks, by number."""
    bank, of = banks.again(db, bank), passages.c
    header = snapshot.Header(
        name=bank.name,
        fingerprint={part: value for part, value in vars(bank.fingerprint).items() if part != "encoders"},
        settings=bank.settings.to_proto(),
        encoders=bank.fingerprint.encoders,
        next_number=bank.next_number,
    )
    write(snapshot.Record(header=header))
    chunks, after = {}, 0
    while rows := listing.page(db, bank, after):
        after, pieces = rows[-1].version, defaultdict(list)
        live = (of.bank == bank.uuid, of.document.in_([row.id for row in rows]), IS_LIVE)
        for piece in db.execute(select(of.number, of.document, of.start, of.page, of.chunks).where(*live)):
            pieces[piece.document].append(piece)
            chunks[piece.number] = piece.chunks
        for row in rows:
            own = sorted(pieces[row.id])
            document = snapshot.Document(
                document=reading.document_with_origin(row),
                preloaded=row.preloaded,
                owner=row.owner,
                first_number=own[0].number,
                passages=[snapshot.Passage(start=piece.start, page=piece.page, chunks=piece.chunks) for piece in own],
            )
            write(snapshot.Record(document=document))
    return chunks


def begin(
    db: Connection,
    header: snapshot.Header,
    fingerprint: Fingerprint,
    settings: BankSettings,
    replace: bool,
    gateway: str,
) -> Bank:
    """A hidden bank to restore into. It is discarded if the gateway's claim on it lapses."""
    _occupant(db, header.name, replace)
    bank = banks.create(db, header.name, fingerprint, settings, Stage.RESTORING)
    banks.update(db, bank, next_number=header.next_number)
    leases.claim(db, bank, gateway)
    return banks.again(db, bank)


def store(db: Connection, bank: Bank, batch: Sequence[snapshot.Document]) -> None:
    """Passages keep their numbers, which are part of what was encoded. Versions begin anew."""
    bank, rows = banks.again(db, bank), Rows(db, bank.uuid)
    for version, record in enumerate(batch, bank.documents + 1):
        text, pieces = record.document.text, record.passages
        edges = [*(piece.start for piece in pieces), len(text)]
        numbered = 0 <= record.first_number <= bank.next_number - len(pieces)
        if not pieces or edges[0] or edges != sorted(edges) or not numbered:
            raise Corrupt(f"the snapshot's passages of {quoted(record.document.id)} don't fit the document")
        outline = outline_of(record.document)
        drafts = []
        for piece, (start, end) in zip(pieces, pairwise(edges), strict=True):
            place = place_in(record.document, outline, start, text[start:end])
            drafts.append(Draft(text[start:end], start, piece.page or None, place, 0, piece.chunks))
        author = Author(record.preloaded, record.owner)
        rows.add(record.document, author, version, record.first_number, [(d, _UNPLACED) for d in drafts])
    rows.flush()
    count = sum(len(record.passages) for record in batch)
    banks.update(db, bank, documents=bank.documents + len(batch), passages=bank.passages + count)


def place(db: Connection, bank: Bank, numbers: Sequence[int] | None, chunk_tokens: int) -> Bank:
    """Logs these passages, or with None some of those that are left. Returns the bank after that."""
    of, log, placed = passages.c, Appender(db, banks.again(db, bank)), []
    query = select(of.number, of.chunks, of.shard).where(of.bank == bank.uuid)
    if numbers is None:
        query = query.where(of.shard == _UNPLACED).limit(_PASSAGES_PER_STEP)
    else:
        query = query.where(of.number.in_(numbers))
    for number, chunks, shard in sorted(db.execute(query)):
        if shard == _UNPLACED:
            version = log.position + 1
            placed.append({"n": number, "s": log.add(number, chunks, version, chunks * chunk_tokens), "v": version})
    if numbers is not None and len(placed) != len(numbers):
        raise Corrupt("the snapshot has the states of a passage twice, or of one that no document has")
    if placed:
        same = (of.bank == bank.uuid, of.number == bindparam("n"))
        db.execute(passages.update().where(*same).values(shard=bindparam("s"), added=bindparam("v")), placed)
    log.finish()
    return banks.again(db, bank)


def publish(db: Connection, bank: Bank, replace: bool) -> tuple[Bank, Bank | None]:
    """Returns it as it now is, and the bank that it retired."""
    model_change.require_unretired(db, bank.fingerprint)
    if old := _occupant(db, bank.name, replace):
        rebuilding.abandon(db, old)
        purging.retire(db, old)
    banks.set_stage(db, bank, Stage.SERVING)
    return banks.again(db, bank), old


def abandon(db: Connection, bank: Bank) -> bool:
    """False if it was published just before its caller gave up."""
    if is_hidden := banks.again(db, bank).stage == Stage.RESTORING:
        banks.discard(db, bank)
    return is_hidden


def _occupant(db: Connection, name: str, replace: bool) -> Bank | None:
    bank = banks.find(db, name)
    if bank and bank.documents and not replace:
        raise AlreadyExists(f"the bank {quoted(name)} holds documents; restore under another name, or replace it")
    return bank
