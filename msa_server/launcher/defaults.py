"""What is used when the user names no model."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from msa_core.errors import Unsupported
from msa_core.runtime.cards import warn_of_idle_card
from msa_core.runtime.memory import total_host_memory

CUDA_MODEL = "EverMind-AI/MSA-4B"
CPU_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# What a machine that is sold with 16 GB reports, less what its graphics take.
_CPU_MODEL_BYTES = 14 << 30


def default_model(device: str) -> str:
    if device.startswith("cuda") or (device == "auto" and _has_cuda()):
        return CUDA_MODEL
    # All of it, and not what is free, so that the choice is the same at every start.
    return CPU_MODEL if total_host_memory() >= _CPU_MODEL_BYTES else SMALL_CPU_MODEL


def stored_model(catalog: Path | str) -> str:
    """The model that most of its documents were stored with. Empty if it has no bank."""
    from msa_server.gateway.catalog import banks  # Slow to import, and a client needs none of it.
    from msa_server.gateway.catalog.database import Database

    if isinstance(catalog, Path) and not catalog.exists():
        return ""
    stored: list[banks.Bank] = []
    Database(catalog, lambda db: stored.extend(banks.every(db))).close()
    serving = [bank for bank in stored if bank.stage == banks.Stage.SERVING]
    return max(serving, key=lambda bank: bank.documents).fingerprint.model if serving else ""


def _has_cuda() -> bool:
    """Raises Unsupported if there is a GPU that a CUDA build of torch can't use."""
    version = metadata.version("torch")
    if sys.platform == "darwin" or version.endswith("+cpu"):
        warn_of_idle_card(version)
        return False
    command = [sys.executable, "-P", "-m", "msa_server.launcher.device_probe"]
    probe = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if probe.returncode:
        raise Unsupported(f"looking for a GPU failed with status {probe.returncode}; pass --device cpu to do without")
    report: dict[str, str] = json.loads(probe.stdout.splitlines()[-1])
    if "refusal" in report:
        raise Unsupported(report["refusal"])
    return report["device"] == "cuda"
