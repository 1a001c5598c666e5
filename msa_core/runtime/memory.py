"""How much of the host's memory this process may use: the machine's, or less under a control group's limit."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil


class _Controller(NamedTuple):
    """Where one version of control groups keeps its figures."""

    mount: str
    # In /proc/self/cgroup.
    name: str
    limit_file: str
    # In memory.stat: what can't be reclaimed, unlike the page cache.
    used_field: str


_CONTROLLERS = (
    _Controller("sys/fs/cgroup", "", "memory.max", "anon"),
    _Controller("sys/fs/cgroup/memory", "memory", "memory.limit_in_bytes", "total_rss"),
)


def total_host_memory(root: Path = Path("/")) -> int:
    return min([_physical(), *(limit for limit, _ in _limits(root))])


def free_host_memory(budget: int | None = None, root: Path = Path("/")) -> int:
    """What is available, within every limit, and within the `budget` of this process if it has one."""
    free = _physical() // 2  # Where nothing below tells.
    with contextlib.suppress(OSError):
        free = _fields(root / "proc/meminfo").get("MemAvailable:", free >> 10) << 10
    if budget:
        own = psutil.Process().memory_info()
        free = min(free, budget - own.rss + getattr(own, "shared", 0))
    return max(0, min([free, *(limit - used for limit, used in _limits(root))]))


def _limits(root: Path) -> Iterator[tuple[int, int]]:
    """The limit and the use of each group that this process is in. A container sees its own group as the top one."""
    lines = []
    with contextlib.suppress(OSError):
        lines = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for controller in _CONTROLLERS:
        own = PurePosixPath(next((path for _, names, path in lines if controller.name in names.split(",")), "/"))
        for group in (own, *own.parents):
            folder = root / controller.mount / str(group).lstrip("/")
            with contextlib.suppress(OSError, ValueError):  # Without a limit, memory.max says "max".
                limit = int((folder / controller.limit_file).read_text())
                yield limit, _fields(folder / "memory.stat").get(controller.used_field, 0)


def _physical() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _fields(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
