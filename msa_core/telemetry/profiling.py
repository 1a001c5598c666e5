"""A timeline of what a running node computes, from torch's profiler."""

import asyncio
import gzip
import tempfile
import threading
from collections.abc import AsyncGenerator
from pathlib import Path

from torch import profiler

from msa_core.errors import Exhausted, InvalidArgument
from msa_core.proto import node
from msa_core.runtime.tasks import to_the_end
from msa_core.runtime.worker import Worker

# Every operation's record stays in memory until the end.
_MOST_SECONDS = 60
_PIECE_BYTES = 1 << 20
# torch has one profiler for the whole process.
_profiling = threading.Lock()


async def profiled(worker: Worker, request: node.ProfileRequest) -> AsyncGenerator[node.ProfileResponse, None]:
    """It holds the names and times of operations, and no tensor's content."""
    if not 0 < request.seconds <= _MOST_SECONDS:
        raise InvalidArgument(
            f"a profile takes more than 0 and at most {_MOST_SECONDS} seconds, not {request.seconds:g}"
        )
    if not _profiling.acquire(blocking=False):
        raise Exhausted("the node is being profiled already")
    try:
        recording = await _record(worker, request.seconds)
        trace = await to_the_end(asyncio.to_thread(_chrome_trace, recording))
    finally:
        _profiling.release()
    for start in range(0, len(trace), _PIECE_BYTES):
        yield node.ProfileResponse(data=trace[start : start + _PIECE_BYTES])


async def _record(worker: Worker, seconds: float) -> profiler.profile:
    """The profiler sees the thread that starts it."""
    recording = profiler.profile(activities=profiler.supported_activities())
    try:
        await to_the_end(worker.run(recording.start))
        await asyncio.sleep(seconds)
    finally:
        await to_the_end(worker.run(recording.stop))
    return recording


def _chrome_trace(recording: profiler.profile) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        recording.export_chrome_trace(str(path))
        return gzip.compress(path.read_bytes(), compresslevel=1)
