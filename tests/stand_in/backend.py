"""Builds and loads backend.cpp, which also keeps each thread's current device."""

import ctypes
import functools
import hashlib
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_suffix(".cpp")
CACHE = Path(__file__).parents[2] / ".cache" / "stand-in"


@functools.cache
def library():
    torch_folder = Path(torch.__file__).resolve().parent
    digest = hashlib.sha256(f"{torch_folder} {torch.__version__} {SOURCE.read_text()}".encode()).hexdigest()
    built = CACHE / f"backend-{digest[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            _compile(torch_folder, built)
    return ctypes.PyDLL(str(built))


def _compile(torch_folder, built):
    partial = built.with_suffix(".partial")
    command = ["g++", "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", partial, f"-I{torch_folder / 'include'}"]
    command += [f"-L{torch_folder / 'lib'}", f"-Wl,-rpath,{torch_folder / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, check=True)
    partial.rename(built)


def device_index(device=None):
    """The index of a device, given in any of the ways that `torch.cuda` accepts."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = device.index
    if device is None:
        return library().current_device()
    if device >= library().device_count():
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return device


def copy_layout(target, source):
    """Gives `target` the sizes, strides and offset of `source`."""
    library().copy_layout(ctypes.c_void_p(target._cdata), ctypes.c_void_p(source._cdata))
