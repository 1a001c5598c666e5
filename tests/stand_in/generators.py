"""Random generators: a CPU's, which can say that it is a device's."""

import weakref

import torch

from tests.stand_in.backend import device_index

_HostGenerator = torch.Generator
# By the C++ object's address, because an operation is given a new Python object for the same generator.
_on_devices = weakref.WeakValueDictionary()


class _GeneratorType(type(_HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class Generator(_HostGenerator, metaclass=_GeneratorType):
    def __new__(cls, device="cpu"):
        if torch.device(device).type != "cuda":
            return _HostGenerator(device)
        generator = super().__new__(cls)
        generator._device = torch.device("cuda", device_index(device))
        _on_devices[generator._cdata] = generator
        return generator

    @property
    def device(self):
        return self._device


def is_on_device(generator):
    return generator._cdata in _on_devices
