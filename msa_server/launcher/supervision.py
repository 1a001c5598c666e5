"""How a child process speaks to its launcher: over its standard streams."""

import json
import os
import threading

from msa_core.errors import Unavailable


def die_with_launcher() -> None:
    """Exits when standard input closes, which it does however the launcher ends, on any system."""

    def watch() -> None:
        while os.read(0, 1024):
            pass
        os._exit(0)  # Nothing needs saving: a segment is on disk before it is acknowledged.

    threading.Thread(target=watch, name="msa-supervision", daemon=True).start()


def report(**outcome: str) -> None:
    """Tells the launcher a node's `address`, or the `error` that stopped it."""
    print(json.dumps(outcome), flush=True)


def read_report(line: bytes, key: str, child: str) -> str | None:
    """On the launcher's side: what a line of the child's output reports under `key`, if anything. Raises its error."""
    if line.startswith(b'{"error"'):
        raise Unavailable(f"{child} can't start: {json.loads(line)['error']}")
    return str(json.loads(line)[key]) if line.startswith(f'{{"{key}"'.encode()) else None
