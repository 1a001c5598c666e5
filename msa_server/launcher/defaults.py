"""What is used when the user names no model or no data folder."""

import hashlib
import json
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import Unsupported
from msa_core.proto import api
from msa_core.runtime.cards import warn_of_idle_card
from msa_core.runtime.folders import cache_folder

CUDA_MODEL = "EverMind-AI/MSA-4B"
CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def default_model(device: str) -> str:
    return CUDA_MODEL if device.startswith("cuda") or (device == "auto" and _has_cuda()) else CPU_MODEL


def default_data(checkpoint: Checkpoint, corpus: Path | None, dtype: str, settings: api.BankSettings) -> Path:
    """One folder per corpus and model. With a corpus it is only a cache, so other settings get another one too."""
    variant = f"{dtype} {settings.SerializeToString().hex()}" if corpus else ""
    fingerprint = Fingerprint.of(checkpoint)
    source = corpus.expanduser().resolve() if corpus else Path("default")
    key = ascii((str(source), fingerprint.weights, fingerprint.config, fingerprint.tokenizer, variant))
    label = re.sub(r"[^A-Za-z0-9._-]+", "_", source.name)[:40]
    return cache_folder() / "banks" / f"{label}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"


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
