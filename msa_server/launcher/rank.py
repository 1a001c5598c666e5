"""A further rank of a tensor-parallel node. It does what the first rank tells it, over its standard input."""

import json
import os
import queue
import sys
import threading
from pathlib import Path

from msa_core.errors import MsaError, describe
from msa_server.launcher.supervision import report


def main() -> None:
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin.buffer:
            lines.put(line)
        os._exit(0)  # The first rank has gone, and this one may be waiting for it.

    threading.Thread(target=listen, name="msa-supervision", daemon=True).start()
    try:
        _follow(lines)
    except (MsaError, OSError) as error:
        report(error=describe(error))
    except Exception as error:
        print(f"a rank failed: {describe(error)}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _follow(lines: queue.SimpleQueue[bytes]) -> None:
    import torch

    from msa_core.checkpoint import Checkpoint
    from msa_core.distributed.group import Group, read_command
    from msa_core.distributed.partition import Partition
    from msa_core.engine.follower import Follower
    from msa_core.models.loader import load_model
    from msa_core.settings import NodeSettings

    job = json.loads(lines.get())
    settings = NodeSettings(**job["settings"])
    torch.set_num_threads(settings.threads or 1)
    with torch.inference_mode():
        group = Group(Partition(job["rank"], settings.tp))
        model = load_model(Checkpoint(Path(job["folder"]), job["name"]), settings, group)
        report(ready="yes")
        lines.get()
        group.connect(job["meeting"], model.decoder.device, settings.stall_seconds)
        follower = Follower(model)
        while True:
            follower.obey(read_command(lines.get()))


if __name__ == "__main__":
    main()
