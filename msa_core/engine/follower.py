"""A further rank of a node: it does its part of whatever the first rank announces."""

import asyncio
from collections.abc import Callable
from typing import Any

from msa_core.engine.inputs import EdgeInputs, LayerInputs, ModelInputs
from msa_core.engine.model_runner import ModelRunner
from msa_core.engine.sizing import pool_tokens
from msa_core.handoff.exporter import Destination, Export, Exporter
from msa_core.handoff.extent import Extent
from msa_core.handoff.importer import Import, Importer, Report, Source
from msa_core.kv.parts import KVPart
from msa_core.models import packed
from msa_core.models.loader import Model
from msa_core.settings import NodeSettings
from msa_core.transport.receiver import Receiver
from msa_core.transport.sender import Sender


class Follower:
    # Made when the first rank starts its engine.
    _runner: ModelRunner
    _exporter: Exporter
    _importer: Importer

    def __init__(
        self,
        model: Model,
        settings: NodeSettings,
        sender: Sender,
        receiver: Receiver,
        report: Callable[[Report], object],
    ) -> None:
        """On the event loop that its transfers are to run on. `report` tells the first rank of their ends."""
        self._model = model
        self._settings = settings
        self._sender = sender
        self._receiver = receiver
        self._report = report
        self._loop = asyncio.get_running_loop()

    def obey(self, command: list[Any]) -> None:
        """On the thread that computes. Each case answers one `Group.together`."""
        match command:
            case ["pool_tokens", int8]:
                pool_tokens(self._model, self._settings, int8, keeps_states=False)
            case ["start_runner", *arguments]:
                self._start(ModelRunner(self._model, *arguments))
            case ["forward", [first_layer, stop_layer, layers, edges, *rest], exports]:
                inputs = ModelInputs(first_layer, stop_layer, LayerInputs(*layers), EdgeInputs(*edges), *rest)
                self._runner.forward(inputs, [_export(*export) for export in exports])
            case ["withdraw", handoff, decode_ranks]:
                self._exporter.withdraw(handoff, decode_ranks)
            case ["import", [handoff, sources, extent, reserved_slots]]:
                sources = [Source(address, KVPart(*part)) for address, part in sources]
                self._importer.begin(Import(handoff, sources, Extent(*extent), reserved_slots))
            case ["abandon", handoff]:
                self._importer.abandon(handoff)
            case ["fill", layer, slots]:
                self._runner.fill(layer, slots, None)
            case ["copy", sources, targets]:
                self._runner.cache.copy(sources, targets)
            case ["swap_out", owner, blocks]:
                self._runner.cache.swap_out(owner, blocks)
            case ["swap_in", owner, places, blocks]:
                self._runner.cache.swap_in(owner, places, blocks)
            case ["read_blocks", blocks, layers]:
                self._runner.read_blocks(blocks, layers)
            case ["run_layer", layer, lengths, gather_kv]:
                packed.run_layer(self._model, layer, lengths, gather_kv, None)
            case ["project", layer, positions, adapter_id]:
                packed.project(self._model, layer, positions, adapter_id, None)
            case _:
                raise ValueError(f"the first rank sent the unknown command {command[0]!r}")

    def _start(self, runner: ModelRunner) -> None:
        group = self._model.group
        self._runner = runner
        self._exporter = runner.exporter = Exporter(group, runner.cache, self._sender)
        self._importer = Importer(group, runner.cache, self._receiver, self._loop, self._report)


def _export(destination: list[Any], extent: list[Any], memory_slots: list[int]) -> Export:
    handoff, parts, int8 = destination
    return Export(Destination(handoff, [KVPart(*part) for part in parts], int8), Extent(*extent), memory_slots)
