"""CUDA graphs: a capture records operations with their buffers, and a replay runs them there again."""

import itertools
import threading
import weakref

import numpy
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.stand_in import rules, streams
from tests.stand_in.counters import count
from tests.stand_in.faults import Hazard, require_healthy
from tests.stand_in.memory import poison

_pool_ids = itertools.count(1)
_capture_order = itertools.count()
_graphs = weakref.WeakSet()


def graph_pool_handle():
    return 0, next(_pool_ids)


class Capture:
    def __init__(self, stream, error_mode):
        self.stream = stream
        # Each takes the stream of the replay.
        self.steps = []
        # Allocations from before the capture. A graph holds their addresses, which doesn't keep them alive.
        self.inputs = set()
        # The values of the allocations that were made during the capture.
        self.made = weakref.WeakKeyDictionary()
        self.failed = False
        self._error_mode = error_mode
        self._thread = threading.current_thread()
        self._streams = []
        self.join(stream)
        streams.captures.append(self)

    def join(self, stream):
        stream.capture = self
        self._streams.append(stream)

    def end(self):
        streams.captures.remove(self)
        for stream in self._streams:
            stream.capture = None
        self.poison_outputs()

    def forbids_waiting(self):
        return self._error_mode == "global" or self._thread is threading.current_thread()

    def refuse(self, cause):
        self.failed = True
        raise torch.AcceleratorError(f"CUDA error: operation not permitted when stream is capturing ({cause})")

    def note_use(self, allocation):
        if allocation not in self.made:
            self.inputs.add(weakref.ref(allocation))

    @torch.inference_mode()
    def poison_outputs(self):
        for values in list(self.made.values()):
            poison(values)

    def record(self, operation, args, kwargs, protected):
        """Runs the operation only for the shapes of its results. The tensors in `protected` aren't written to."""
        spared = {id(values) for values in protected}
        trial = tree_map_only(torch.Tensor, lambda t: _zeros_like(t) if id(t) in spared else t, (args, kwargs))
        try:
            result = operation.run(*trial[0], **trial[1])
        except (IndexError, RuntimeError) as error:
            if not rules.is_device_assert(error):
                raise
            # No kernel runs during a capture, so what the buffers hold can't be at fault.
            trial = tree_map_only(torch.Tensor, _zeros_like, (args, kwargs))
            result = operation.run(*trial[0], **trial[1])
        outputs = None if operation.returns_written else result
        self.steps.append(_step(operation, *tree_map_only(torch.Tensor, torch.ops.aten.alias, (args, kwargs, outputs))))
        return result


def _step(operation, args, kwargs, outputs):
    targets = [] if outputs is None else tree_leaves(outputs)

    def run(stream):
        result = rules.run_kernel(operation, args, kwargs)
        results = [result] if isinstance(result, torch.Tensor) else tree_leaves(result)
        for target, values in zip(targets, results, strict=False):
            if target is not None:
                target.copy_(values)

    return run


def _zeros_like(values):
    """From pages that cost nothing until they are touched, since `values` may be a whole KV cache."""
    pages = numpy.zeros(values.nbytes + values.itemsize, numpy.uint8)
    return torch.from_numpy(pages).view(values.dtype)[:-1].view(values.shape)


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self._capture = None
        self._pool = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        require_healthy()
        stream = streams.current_stream()
        if stream is streams.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self._capture:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self._pool = pool or graph_pool_handle()
        self._order = next(_capture_order)
        self._capture = Capture(stream, capture_error_mode)

    def capture_end(self):
        self._capture.end()
        if self._capture.failed:
            self._capture = None
            raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")
        _graphs.add(self)

    def replay(self):
        require_healthy()
        if not self._capture:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        stream = streams.current_stream(self._capture.stream.device)
        for reference in self._capture.inputs:
            if reference() is None:
                raise Hazard("a graph is replayed after a tensor that it uses has been freed")
        count("launches")
        count("replays")
        stream.advance()
        with torch.inference_mode():
            for step in self._capture.steps:
                step(stream)
        # A later capture in the same pool may have put its outputs where this graph keeps its temporaries.
        for other in list(_graphs):
            if other._pool == self._pool and other._order > self._order:
                other._capture.poison_outputs()

    def pool(self):
        return self._pool

    def reset(self):
        _graphs.discard(self)
        self._capture = None


class graph:
    # As in torch, one stream serves every capture that names none, on whichever device was current at the first.
    default_capture_stream = None

    def __init__(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        if stream is None and graph.default_capture_stream is None:
            graph.default_capture_stream = streams.Stream()
        self._graph = cuda_graph
        self._pool = pool
        self._error_mode = capture_error_mode
        self._context = streams.StreamContext(stream or graph.default_capture_stream)

    def __enter__(self):
        streams.synchronize()
        self._context.__enter__()
        self._graph.capture_begin(self._pool, self._error_mode)

    def __exit__(self, *error):
        try:
            self._graph.capture_end()
        finally:
            self._context.__exit__()
