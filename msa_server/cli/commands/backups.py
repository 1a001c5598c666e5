"""`msa backup`, and what `msa restore` does with one."""

import contextlib
from dataclasses import replace as changed
from typing import Annotated

import typer

from msa_core.errors import NotFound, quoted
from msa_server.cli.options.shared import Json, Target, count
from msa_server.cli.output.formats import plural, print_json, size
from msa_server.cli.target import open_target, or_default_server
from msa_server.progress import Bars
from msa_server.terminal import safe, say


async def backup(
    *,
    to: Annotated[str, typer.Argument(help="A folder, or s3://BUCKET/PREFIX. Each backup gets a folder in it.")],
    keep: Annotated[int | None, count("Afterwards, delete all but the newest N backups there.")] = None,
    as_json: Json = False,
    target: Target,
) -> None:
    """Save every bank, with its encoded passages, and all keys and usage. Writes may go on meanwhile."""
    from msa_server.backup.backups import Backup, prune  # Slow to import.
    from msa_server.backup.places import place_at

    place = place_at(to)
    async with open_target(or_default_server(target)) as gateway:
        with contextlib.closing(Bars()) as bars:
            saved = await Backup.take(gateway, place, lambda done, total: bars.show("Saving banks", done, total))
    deleted = await prune(place, keep) if keep else []
    banks = saved.manifest.banks
    location, total = f"{to.rstrip('/')}/{saved.name}", sum(bank.bytes for bank in banks)
    if as_json:
        print_json({"backup": location, "banks": [bank.name for bank in banks], "bytes": total, "deleted": deleted})
    else:
        print(f"Saved {plural(len(banks), 'bank')}, the keys and the usage in {safe(location)}: {size(total)}")


async def restore_backup(location: str, replace: bool, as_json: bool, target: Target) -> None:
    """With --bank, only that bank."""
    from msa_server.backup.backups import Backup
    from msa_server.backup.places import place_at

    saved, only = await Backup.latest(place_at(location), location), target.local.bank.given_bank
    banks = [bank for bank in saved.manifest.banks if only in (None, bank.name)]
    if only and not banks:
        raise NotFound(f"the backup has no bank {quoted(only)}")
    target = or_default_server(target)
    if not target.local.model.model:
        model = changed(target.local.model, model=saved.manifest.model)
        target = changed(target, local=changed(target.local, model=model))

    async with open_target(target) as gateway:
        if not replace and not only:
            await saved.require_room(gateway)
        documents = 0
        with contextlib.closing(Bars()) as bars:
            for index, bank in enumerate(banks):
                bars.show("Restoring banks", index, len(banks))
                documents += (await saved.restore_bank(gateway, bank, replace)).documents
        imported = None if only else await saved.restore_accounts(gateway)

    keys = list(imported.added) if imported else []
    for name in imported.conflicts if imported else ():
        say(f"warning: the key {quoted(name)} isn't restored, because its name or its secret is another key's here")
    if as_json:
        print_json({"banks": [bank.name for bank in banks], "documents": documents, "keys": keys})
    else:
        held = plural(documents, "document")
        print(f"Restored {plural(len(banks), 'bank')} with {held}, and {plural(len(keys), 'key')}")
