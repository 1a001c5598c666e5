"""The child's side of a local cluster. It speaks to its launcher over its standard streams."""

import json
import os
import threading


def die_with_launcher() -> None:
    """Exits when standard input closes, which it does however the launcher ends, on any system."""

    def watch() -> None:
        while os.read(0, 1024):
            pass
        os._exit(0)  # Nothing needs saving: a segment is on disk before it is acknowledged.

    threading.Thread(target=watch, name="msa-supervision", daemon=True).start()


def report(**outcome: str) -> None:
    """Tells the launcher this node's `address`, or the `error` that stopped it."""
    print(json.dumps(outcome), flush=True)
