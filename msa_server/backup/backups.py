"""A backup is a folder, named by its time, with a snapshot of each bank, the keys and usage, and last a manifest."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from msa_core.errors import AlreadyExists, Corrupt, Mismatch, NotFound, quoted
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_core.runtime.tasks import stream_of
from msa_server.backup.places import Place
from msa_server.services import Api

_MANIFEST = "manifest.json"
_ACCOUNTS = "accounts.json"
_NAME = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{6}\.[0-9]{3}Z")


class SavedBank(BaseModel):
    name: str
    file: Annotated[str, Field(pattern=r"^bank-[0-9]+\.snapshot$")]
    bytes: int


class Manifest(BaseModel):
    format: Literal[1] = 1
    # The checkpoint that encoded the banks.
    model: str
    banks: list[SavedBank]


@dataclass(frozen=True)
class Backup:
    place: Place
    # Its folder's, within the place. Empty if the place is that folder.
    name: str
    manifest: Manifest

    @classmethod
    async def take(cls, gateway: Api, place: Place, on_bank: Callable[[int, int], None]) -> Self:
        """Each bank is as it was at one moment. Writes may go on."""
        name = datetime.now(UTC).strftime("%Y-%m-%dT%H%M%S.%f")[:-3] + "Z"
        status = await gateway.status(api.StatusRequest())
        # This needs admin on every bank, so no key saves only what it happens to see.
        await _save(place, f"{name}/{_ACCOUNTS}", gateway.export_accounts(api.ExportAccountsRequest()))
        saved = []
        for index, bank in enumerate(status.banks):
            on_bank(index, len(status.banks))
            file = f"bank-{index}.snapshot"
            try:
                size = await _save(
                    place, f"{name}/{file}", gateway.snapshot_bank(api.SnapshotBankRequest(name=bank.name))
                )
            except NotFound:  # It has been deleted meanwhile.
                continue
            saved.append(SavedBank(name=bank.name, file=file, bytes=size))
        manifest = Manifest(model=status.model, banks=saved)
        await place.write(f"{name}/{_MANIFEST}", stream_of([manifest.model_dump_json(indent=1).encode()]))
        return cls(place, name, manifest)

    @classmethod
    async def latest(cls, place: Place, location: str) -> Self:
        """The one that the place is, or else the newest whole one in it."""
        files = await place.names()
        names = [""] if _MANIFEST in files else _whole(files)
        if not names:
            raise NotFound(f"{location} holds no whole backup; `msa backup` writes one")
        text = b"".join([piece async for piece in place.read(_within(names[-1], _MANIFEST))])
        try:
            backup = cls(place, names[-1], Manifest.model_validate_json(text))
        except ValidationError as error:
            if error.errors()[0]["loc"] == ("format",):
                raise Mismatch(f"the backup in {location} has a later format than this release reads") from None
            raise Corrupt(f"the manifest of the backup in {location} is damaged") from None
        needed = {_within(backup.name, file) for file in (_ACCOUNTS, *(bank.file for bank in backup.manifest.banks))}
        if missing := needed - set(files):
            raise Corrupt(f"the backup in {location} lacks {min(missing)}")
        return backup

    async def require_room(self, gateway: Api) -> None:
        """Before anything is restored."""
        saved = {bank.name for bank in self.manifest.banks}
        for bank in (await gateway.list_banks(api.ListBanksRequest())).banks:
            if bank.documents and bank.name in saved:
                raise AlreadyExists(f"the bank {quoted(bank.name)} holds documents; --replace takes such banks' places")

    async def restore_bank(self, gateway: Api, bank: SavedBank, replace: bool) -> api.BankStatus:
        async def requests() -> AsyncIterator[api.RestoreBankRequest]:
            yield api.RestoreBankRequest(name=bank.name, replace=replace)
            async for piece in self.place.read(_within(self.name, bank.file)):
                yield api.RestoreBankRequest(data=piece)

        return (await gateway.restore_bank(requests())).bank

    async def restore_accounts(self, gateway: Api) -> api.ImportAccountsResponse:
        """This comes last, because a server that had no keys then needs one of them."""
        pieces = self.place.read(_within(self.name, _ACCOUNTS))
        return await gateway.import_accounts(api.ImportAccountsRequest(data=piece) async for piece in pieces)


async def prune(place: Place, keep: int) -> list[str]:
    """Deletes all but the newest whole backups, and the unfinished ones before those. Returns their names."""
    files = await place.names()
    kept = _whole(files)[-keep:]
    doomed = {file: name for file in files if _NAME.fullmatch(name := file.partition("/")[0]) and name < kept[0]}
    # Manifests go first, so that no backup with a missing file looks whole.
    for file in sorted(doomed, key=lambda file: not file.endswith(_MANIFEST)):
        await place.delete(file)
    return sorted(set(doomed.values()))


async def _save(
    place: Place, name: str, responses: Stream[api.SnapshotBankResponse] | Stream[api.ExportAccountsResponse]
) -> int:
    """Returns the file's size."""
    size = 0

    async def pieces() -> AsyncIterator[bytes]:
        nonlocal size
        async for response in responses:
            size += len(response.data)
            yield response.data

    async with aclosing(responses):
        await place.write(name, pieces())
    return size


def _whole(files: list[str]) -> list[str]:
    """The names of the backups that have a manifest, the oldest first."""
    return sorted(name for file in files if _NAME.fullmatch(name := file.removesuffix(f"/{_MANIFEST}")))


def _within(folder: str, file: str) -> str:
    return f"{folder}/{file}" if folder else file
