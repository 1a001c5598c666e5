"""Makes this machine seem to have an NVIDIA card, or a CUDA build of torch, to this process and its children."""

import os
from importlib import metadata


def install_nvidia_smi(folder, monkeypatch, output, status=0):
    program = folder / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho '{output}'\nexit {status}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def install_cuda_build(folder, monkeypatch):
    """One whose driver gives it no device."""
    (folder / "sitecustomize.py").write_text("import torch\ntorch.version.cuda = '13.0'\n")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version(name).removesuffix("+cpu"))
