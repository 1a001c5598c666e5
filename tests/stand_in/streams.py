"""Streams and events. Work is done at once, and vector clocks say who is entitled to know that it has been."""

import functools
import threading
import time

import torch

from tests.stand_in.backend import device_index
from tests.stand_in.counters import count
from tests.stand_in.faults import Hazard, require_healthy

lock = threading.RLock()
# Copies between pinned memory and a device that nobody has waited for, oldest first.
in_flight = []
# The graph captures that are under way, in any thread.
captures = []
# For each stream, how much of its work the host has waited for.
_host_clock = {}
# For each stream that has had work, how much.
_launched = {}


class _Thread(threading.local):
    def __init__(self):
        self.streams = {}


_thread = _Thread()


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", device_index(device))
        self.capture = None
        # For each stream, how much of its work comes before this one's next.
        self._clock = {}

    def advance(self):
        """Notes one more piece of work, and returns its place in time."""
        with lock:
            self._clock[self] = _launched[self] = _launched.get(self, 0) + 1
            return self, self._clock[self]

    def follows(self, moment):
        return _reached(self._clock, moment) or _reached(_host_clock, moment)

    def require_ready(self, allocation):
        if allocation.made_at and not self.follows(allocation.made_at):
            raise Hazard("a tensor is used on a stream that hasn't waited for the stream that computes it")

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        require_healthy()
        _merge(self._clock, event.clock)
        if event.capture in captures:
            event.capture.join(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self, cause="Stream.synchronize"):
        _wait(self._clock, cause)

    def query(self):
        return self.record_event().query()

    def __enter__(self):
        self._context = StreamContext(self)
        self._context.__enter__()
        return self

    def __exit__(self, *error):
        self._context.__exit__(*error)


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self.clock = {}
        self.capture = None
        self._timed = enable_timing
        self._seconds = None

    def record(self, stream=None):
        require_healthy()
        stream = stream or current_stream()
        with lock:
            self.clock = stream._clock.copy()
        self.capture = stream.capture
        self._seconds = time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        _wait(self.clock, "Event.synchronize")

    def query(self):
        """The device has always finished, and asking isn't a wait."""
        require_healthy()
        _catch_up(self.clock)
        return True

    def elapsed_time(self, end):
        if not (self._timed and end._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        return (end._seconds - self._seconds) * 1000


class StreamContext:
    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        if self._stream:
            self._previous = [current_stream(self._stream.device), current_stream()]
            set_stream(self._stream)

    def __exit__(self, *error):
        if self._stream:
            for stream in self._previous:
                set_stream(stream)


@functools.cache
def _default_stream(index):
    return Stream(index)


def default_stream(device=None):
    with lock:
        return _default_stream(device_index(device))


def current_stream(device=None):
    index = device if type(device) is int else device_index(device)
    return _thread.streams.get(index) or default_stream(index)


def set_stream(stream):
    _thread.streams[stream.device.index] = stream
    torch.cuda.set_device(stream.device)


def synchronize(device=None):
    index = device_index(device)
    for capture in captures.copy():
        if capture.stream.device.index == index:
            capture.refuse("torch.cuda.synchronize")
    with lock:
        clock = {}
        for stream in _launched:
            if stream.device.index == index:
                _merge(clock, stream._clock)
    _wait(clock, "torch.cuda.synchronize")


def _wait(clock, cause):
    require_healthy()
    for capture in captures.copy():
        if capture.forbids_waiting():
            capture.refuse(cause)
    count("waits", cause)
    _catch_up(clock)


def _catch_up(clock):
    _merge(_host_clock, clock)
    finish_copies(lambda copy: _reached(_host_clock, copy.moment))


def finish_copies(condition):
    with lock:
        for copy in [copy for copy in in_flight if condition(copy)]:
            in_flight.remove(copy)
            copy.finish()


def _reached(clock, moment):
    stream, tick = moment
    return clock.get(stream, 0) >= tick


def _merge(clock, other):
    with lock:
        for stream, tick in other.items():
            clock[stream] = max(tick, clock.get(stream, 0))
