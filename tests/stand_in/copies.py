"""Copies between the host and a device. Both sides are CPU tensors here: `values` holds the device's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.stand_in import streams
from tests.stand_in.counters import count
from tests.stand_in.faults import Hazard
from tests.stand_in.memory import poison


@dataclass(eq=False)
class _InFlight:
    moment: tuple
    host_address: int
    finish: Callable


def upload(values, host, stream, non_blocking):
    if non_blocking and host.is_pinned():
        _start(functools.partial(_start_upload, values, host), stream)
    else:
        _block("uploads", stream, non_blocking)
        values.copy_(host)


def download(host, values, stream, non_blocking):
    if non_blocking and host.is_pinned():
        _start(functools.partial(_start_download, host, values), stream)
    else:
        _block("downloads", stream, non_blocking)
        host.copy_(values)


def _block(kind, stream, non_blocking):
    cause = "a copy with pageable memory" if non_blocking else "a blocking copy"
    stream.synchronize(cause)
    count(kind, cause)


def _start(copy, stream):
    if stream.capture:
        stream.capture.steps.append(copy)
    else:
        copy(stream)


def _start_upload(values, host, stream):
    _finish_earlier_copies(host, stream)
    values.copy_(host)
    sent = _bytes_of(host)

    def require_unchanged():
        if not torch.equal(_bytes_of(host), sent):
            raise Hazard("pinned memory was overwritten before its upload had been waited for")

    _leave_in_flight("uploads", host, stream, require_unchanged)


def _start_download(host, values, stream):
    """Until it is waited for, the target holds poison."""
    _finish_earlier_copies(host, stream)
    received = values.clone()
    poison(host)

    @torch.inference_mode()
    def deliver():
        host.copy_(received)

    _leave_in_flight("downloads", host, stream, deliver)


def _leave_in_flight(kind, host, stream, finish):
    count(kind, "an asynchronous copy")
    with streams.lock:
        streams.in_flight.append(_InFlight(stream.advance(), _address(host), finish))


def _finish_earlier_copies(host, stream):
    """A stream runs its copies in order, so one may use the pinned memory that an earlier one used."""
    address = _address(host)
    streams.finish_copies(lambda copy: copy.host_address == address and stream.follows(copy.moment))


def _address(host):
    return host.untyped_storage().data_ptr()


def _bytes_of(host):
    return torch.empty(host.numel(), dtype=host.dtype).copy_(host.detach().reshape(-1)).view(torch.uint8)
