"""What is used when the user names no model."""

import json
import subprocess
import sys
from importlib import metadata

from msa_core.errors import Unsupported
from msa_core.runtime.cards import warn_of_idle_card

CUDA_MODEL = "EverMind-AI/MSA-4B"
CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def default_model(device: str) -> str:
    return CUDA_MODEL if device.startswith("cuda") or (device == "auto" and _has_cuda()) else CPU_MODEL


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
