"""`msa snapshot` and `msa restore`."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import typer

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import api
from msa_core.transport.frames import FRAME_BYTES
from msa_server.cli.commands.backups import restore_backup
from msa_server.cli.options.flags import flag
from msa_server.cli.options.shared import Json, Target
from msa_server.cli.output.binary import reading, writing
from msa_server.cli.output.formats import plural, print_json, size
from msa_server.cli.target import open_target
from msa_server.files.opening import STDIN
from msa_server.messages import fields
from msa_server.progress import Bars
from msa_server.terminal import say


async def snapshot(
    *,
    file: Annotated[Path, typer.Argument(help="The file to write, or - for standard output.")],
    force: Annotated[bool, flag("Overwrite the file if it exists.", "--force")] = False,
    as_json: Json = False,
    target: Target,
) -> None:
    """Save a bank as it is at this moment, with its encoded passages. Writes may go on meanwhile."""
    if file == STDIN and (as_json or sys.stdout.isatty()):
        raise InvalidArgument("a snapshot is binary, so - needs a pipe, and can't go with --json")
    written, request = 0, api.SnapshotBankRequest(name=target.bank)
    with writing(file.expanduser(), force) as output:
        async with open_target(target) as gateway, contextlib.aclosing(gateway.snapshot_bank(request)) as pieces:
            async for piece in pieces:
                written += await asyncio.to_thread(output.write, piece.data)
    if as_json:
        print_json({"bank": target.bank, "file": str(file), "bytes": written})
    else:
        (say if file == STDIN else print)(f"The bank {quoted(target.bank)} is saved: {size(written)}")


async def restore(
    *,
    source: Annotated[
        str, typer.Argument(help="A file of `msa snapshot`, - for standard input, or a folder or URL of `msa backup`.")
    ],
    replace: Annotated[
        bool, flag("Take the place of a bank that holds documents, and delete it.", "--replace")
    ] = False,
    as_json: Json = False,
    target: Target,
) -> None:
    """Make a bank from a snapshot, or all banks and keys from the newest backup, on any number of shards.

    A snapshot's bank keeps its name, unless --bank gives another. Of a backup, --bank takes only that bank.
    """
    if "://" in source or Path(source).expanduser().is_dir():
        await restore_backup(source, replace, as_json, target)
        return
    with reading(Path(source).expanduser()) as file, contextlib.closing(Bars()) as bars:

        async def requests() -> AsyncIterator[api.RestoreBankRequest]:
            yield api.RestoreBankRequest(name=target.local.bank.given_bank, replace=replace)
            done, total = 0, os.fstat(file.fileno()).st_size
            while piece := await asyncio.to_thread(file.read, FRAME_BYTES):
                if total > FRAME_BYTES:
                    bars.show("Restoring", done := done + len(piece), total)
                yield api.RestoreBankRequest(data=piece)

        async with open_target(target) as gateway:
            bank = (await gateway.restore_bank(requests())).bank
    if as_json:
        print_json(fields(bank))
    else:
        print(f"The bank {quoted(bank.name)} is restored, with {plural(bank.documents, 'document')}")
