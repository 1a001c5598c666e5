"""Fetches a model's files from the Hugging Face hub, or from its cache."""

import contextlib
import io
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from tqdm import tqdm

from msa_core.errors import Unavailable, describe, quoted

# Bytes done, and bytes known of so far.
OnProgress = Callable[[int, int], None]

_REPORT_SECONDS = 0.2


def cached(model: str, revision: str | None, patterns: list[str]) -> Path:
    look = partial(_snapshot, model, revision=revision, allow_patterns=patterns, local_files_only=True)
    if own := _own_cache():
        with contextlib.suppress(Unavailable):
            return look(cache_dir=own)
    return look()


def download(model: str, revision: str | None, patterns: list[str], on_progress: OnProgress | None = None) -> Path:
    """The hub's own bars show no time left, and it makes Ctrl-C wait for the file in hand.

    So it runs on another thread with silent bars, and this one reads them.
    """
    bars: list[Any] = []

    class Silent(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, name: str | None = None, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False, "mininterval": 3600})
            if self.unit == "B":
                bars.append(self)

    outcome: Future[Path] = Future()

    def fetch() -> None:
        try:
            options = {"revision": revision, "allow_patterns": patterns, "cache_dir": _own_cache()}
            outcome.set_result(_snapshot(model, tqdm_class=Silent, **options))
        except Unavailable as error:
            outcome.set_exception(error)

    threading.Thread(target=fetch, name="msa-download", daemon=True).start()
    while not outcome.done():
        wait([outcome], _REPORT_SECONDS)
        # Each byte bar covers all the files.
        if on_progress and (total := max((bar.total or 0 for bar in bars), default=0)):
            on_progress(int(min(max(bar.n for bar in bars), total)), int(total))
    return outcome.result()


def _own_cache() -> Path | None:
    """Where downloads go if the hub's cache can only be read, as a shared volume of another owner can."""
    from huggingface_hub.constants import HF_HUB_CACHE

    shared = Path(HF_HUB_CACHE).absolute()
    nearest = next(folder for folder in (shared, *shared.parents) if os.access(folder, os.F_OK))
    return None if os.access(nearest, os.W_OK) else user_cache_path("msa-server") / "hub"


def _snapshot(model: str, **options: Any) -> Path:
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(model, **options))
    except Exception as error:  # The hub client's errors share no base class.
        cause = describe(error)[:200]
        raise Unavailable(f"{quoted(model)} isn't a folder and couldn't be downloaded: {cause}") from None
