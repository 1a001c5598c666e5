"""Progress with time left, on standard error: a bar on a terminal, and a line now and then in a log."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator
from datetime import timedelta
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.encoder_files import EncoderFiles
from msa_core.errors import MsaError
from msa_core.proto import api
from msa_core.runtime.tasks import running
from msa_server.services import Api
from msa_server.terminal import say

_LOG_SECONDS = 10
_POLL_SECONDS = 0.5


class Bars:
    """One bar at a time, which starts anew when the label changes."""

    def __init__(self) -> None:
        self._interactive = sys.stderr.isatty()
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=Console(stderr=True),
            disable=not self._interactive,
            redirect_stdout=False,
            transient=True,
        )
        self._label = ""
        self._task: TaskID | None = None
        self._logged = 0.0

    def show(self, label: str, done: int, total: int) -> None:
        if self._task is None or label != self._label:
            self.close()
            self._label, self._logged = label, time.monotonic()
            self._task = self._progress.add_task(label, total=total, completed=done)
            if self._interactive:
                self._progress.start()
            else:
                say(f"{label}…")
        self._progress.update(self._task, completed=done, total=total)
        if not self._interactive and time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged, task = time.monotonic(), self._progress.tasks[0]
            left = "" if task.time_remaining is None else f", {timedelta(seconds=task.time_remaining)} left"
            say(f"{label}: {task.percentage:.0f}%{left}")

    def close(self) -> None:
        if self._task is not None:
            if self._interactive:
                self._progress.stop()
            self._progress.remove_task(self._task)
            self._task = None


def open_checkpoint(model: str, revision: str | None) -> Checkpoint:
    """Shows its download, if it needs one."""
    with contextlib.closing(Bars()) as bars:
        return Checkpoint.open(model, revision, partial(bars.show, f"Downloading {model}"))


def open_encoder(name: str, pin: str = "") -> EncoderFiles:
    """Shows its download, if it needs one."""
    with contextlib.closing(Bars()) as bars:
        return EncoderFiles.open(name, pin, partial(bars.show, f"Downloading {name}"))


@contextlib.asynccontextmanager
async def watching(gateway: Api, bank: str) -> AsyncIterator[None]:
    """Shows the bank's encoding while the block runs."""

    async def watch(bars: Bars) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(MsaError):  # The block itself will hear of it.
                for status in (await gateway.list_banks(api.ListBanksRequest())).banks:
                    if status.name == bank and (work := status.progress).stage:
                        bars.show(work.stage.capitalize(), work.done_tokens, work.total_tokens)

    with contextlib.closing(Bars()) as bars:
        async with running(watch(bars)):
            yield
