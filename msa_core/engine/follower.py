"""A further rank of a tensor-parallel node: it does its part of whatever the first rank announces."""

from typing import Any

from msa_core.engine.inputs import EdgeInputs, LayerInputs, ModelInputs
from msa_core.engine.model_runner import ModelRunner
from msa_core.models import packed
from msa_core.models.loader import Model


class Follower:
    _runner: ModelRunner

    def __init__(self, model: Model) -> None:
        self._model = model

    def obey(self, command: list[Any]) -> None:
        """Each case answers one `Group.together`."""
        match command:
            case ["start_runner", *arguments]:
                self._runner = ModelRunner(self._model, *arguments)
            case ["forward", [first_layer, stop_layer, layers, edges, *rest]]:
                self._runner.forward(
                    ModelInputs(first_layer, stop_layer, LayerInputs(*layers), EdgeInputs(*edges), *rest)
                )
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
            case ["write_states", blocks]:
                self._runner.write_states(blocks, None)
            case ["run_layer", layer, lengths, gather_kv]:
                packed.run_layer(self._model, layer, lengths, gather_kv, None)
            case ["project", layer, positions, adapter_id]:
                packed.project(self._model, layer, positions, adapter_id, None)
            case _:
                raise ValueError(f"the first rank sent the unknown command {command[0]!r}")
