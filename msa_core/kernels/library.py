"""Loads the best build of the kernels that this processor can run, and calls into it."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import numpy
import torch
from torch import Tensor

from msa_core.errors import InvalidArgument, Unsupported, quoted

# The best first, each with the features that it needs. setup.py has their compiler flags.
_AVX2 = ("avx2", "fma3", "f16c")
_AVX512 = (*_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
_BUILDS = {"avx512vnni": (*_AVX512, "avx512_vnni"), "avx512": _AVX512, "avx2": _AVX2, "neon": ("neon", "dot")}

Argument: TypeAlias = "Tensor | numpy.ndarray | int | ctypes.Structure | ctypes.Array[Any] | None"


class Kernels:
    def __init__(self, name: str, path: str) -> None:
        self.name = name
        if sys.platform == "darwin":  # There they are linked to no OpenMP library, and look for one that is global.
            ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libomp.dylib"), ctypes.RTLD_GLOBAL)
        # torch is loaded, so this shares its OpenMP threads. Calls release the interpreter's lock.
        self._library = ctypes.CDLL(path)

    def __call__(self, function: str, *arguments: Argument) -> None:
        """Arrays must be contiguous, on the CPU, and of the types and sizes that the function expects."""
        call: Callable[..., object] = getattr(self._library, function)
        call(*map(_argument, (torch.get_num_threads(), *arguments)))


def usable_builds() -> dict[str, str]:
    """Their files, the best first."""
    features = torch.cpu.get_capabilities()
    specs = {
        name: find_spec(f"{__package__}._{name}") for name, needs in _BUILDS.items() if all(map(features.get, needs))
    }
    return {name: spec.origin for name, spec in specs.items() if spec and spec.origin}


@functools.cache
def kernels() -> Kernels | None:
    """None where there are none, or MSA_KERNELS is `none`. That variable may also name a build."""
    builds = usable_builds()
    name = os.environ.get("MSA_KERNELS") or next(iter(builds), "none")
    if name == "none":
        return None
    if name not in _BUILDS:
        raise InvalidArgument(f"MSA_KERNELS must be none or one of {', '.join(_BUILDS)}, not {quoted(name)}")
    if name not in builds:
        raise Unsupported(f"the {name} kernels weren't compiled, or this processor can't run them")
    return Kernels(name, builds[name])


def address(tensor: Tensor | None) -> int | None:
    """For a structure's field. Whoever holds the structure must hold the tensor too."""
    assert tensor is None or (tensor.is_cpu and tensor.is_contiguous())
    return None if tensor is None else tensor.data_ptr()


def _argument(value: Argument) -> object:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, numpy.ndarray):
        assert value.flags.c_contiguous
        return ctypes.c_void_p(value.ctypes.data)
    return ctypes.c_void_p(address(value)) if value is None or isinstance(value, Tensor) else ctypes.byref(value)
