"""The Arm build of the kernels, cross-compiled and called under qemu-user, in place of a native build."""

import ctypes
import runpy
import subprocess
from pathlib import Path

import numpy
import torch

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
_ROOT = Path(__file__).parents[2]
_ARGUMENTS, _HEADER_BYTES, _THREADS = 12, 4096, 2


def build_for_arm(folder):
    setup = runpy.run_path(str(_ROOT / "setup.py"))
    flags = [*setup["COMMON"].split(), *setup["ARM"]["neon"].split(), "-fopenmp", "-shared", "-fPIC"]
    sources = sorted((_ROOT / setup["KERNELS"]).glob("*.cpp"))
    subprocess.run([COMPILER, *flags, *sources, "-o", folder / "neon.so"], check=True)
    subprocess.run([COMPILER, Path(__file__).with_suffix(".cpp"), "-o", folder / "call"], check=True)


class EmulatedKernels:
    """A call copies all the memory that its arguments lead to into a file, and back again."""

    name = "neon"

    def __init__(self, folder, monkeypatch):
        self._folder = folder
        # By address: the bytes of every tensor whose address was taken, which a structure may hold.
        self._regions = {}
        data_ptr = torch.Tensor.data_ptr

        def noting(tensor):
            storage = tensor.untyped_storage()
            self._regions[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            return data_ptr(tensor)

        monkeypatch.setattr(torch.Tensor, "data_ptr", noting)

    def __call__(self, function, *arguments):
        image = _Image(self._regions)
        for index, argument in enumerate((_THREADS, *arguments)):
            image.put(8 * index, argument)
        file = self._folder / "memory"
        image.write(file)
        command = [EMULATOR, "-L", "/usr/aarch64-linux-gnu", self._folder / "call", self._folder / "neon.so"]
        subprocess.run([*command, function, file], check=True)
        image.read_back(file)


class _Image:
    def __init__(self, regions):
        self._regions = regions
        self._bytes = bytearray(_HEADER_BYTES)
        self._pointers = []
        # By address, each region that has been copied in, and its offset.
        self._copied = {}

    def put(self, place, argument):
        if isinstance(argument, torch.Tensor):
            self._point(place, self._offset_of(argument.data_ptr()))
        elif isinstance(argument, numpy.ndarray):
            self._point(place, self._copy(argument.reshape(-1).view(numpy.uint8)))
        elif isinstance(argument, ctypes.Structure | ctypes.Array):
            offset = self._append(bytes(argument))
            self._point(place, offset)
            for within, address in _pointers_in(argument):
                self._point(offset + within, self._offset_of(address))
        else:
            self._set(place, argument or 0)

    def write(self, file):
        for index, word in enumerate([len(self._pointers), *self._pointers], _ARGUMENTS):
            self._set(8 * index, word)
        file.write_bytes(self._bytes)

    def read_back(self, file):
        after = numpy.fromfile(file, numpy.uint8)
        for region, offset in self._copied.values():
            if not numpy.array_equal(region, changed := after[offset : offset + len(region)]):
                region[:] = changed

    def _offset_of(self, address):
        start, region = next(each for each in self._regions.items() if 0 <= address - each[0] < len(each[1]))
        return self._copy(region) + address - start

    def _copy(self, region):
        if region.ctypes.data not in self._copied:
            self._copied[region.ctypes.data] = (region, self._append(region.data))
        return self._copied[region.ctypes.data][1]

    def _append(self, content):
        self._bytes += bytes(-len(self._bytes) % 64)
        offset = len(self._bytes)
        self._bytes += content
        return offset

    def _point(self, place, offset):
        self._set(place, offset)
        self._pointers.append(place)

    def _set(self, place, word):
        self._bytes[place : place + 8] = int(word).to_bytes(8, "little", signed=True)


def _pointers_in(value, start=0):
    """Where each is, and its address."""
    if isinstance(value, ctypes.Array):
        for index, item in enumerate(value):
            yield from _pointers_in(item, start + index * ctypes.sizeof(item))
        return
    for name, kind in value._fields_:
        place, field = start + getattr(type(value), name).offset, getattr(value, name)
        if isinstance(field, ctypes.Structure):
            yield from _pointers_in(field, place)
        elif kind is ctypes.c_void_p and field:
            yield place, field
