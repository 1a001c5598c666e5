"""Gives a bank its router, if this node's model encoded it."""

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import InvalidArgument
from msa_core.layers.weights import Weights
from msa_core.models.loader import Model
from msa_core.proto import node
from prefill_node.routing.router import Router


class Routers:
    def __init__(self, model: Model) -> None:
        """On the worker, and before the engine's pool takes what is left of the device."""
        self._fingerprint = model.fingerprint
        self._router = None
        if model.checkpoint.native:
            weights = Weights(model.checkpoint, model.decoder.device, model.decoder.dtype)
            self._router = Router(model.checkpoint.native, model.decoder, weights)

    def require_model_of(self, bank: node.Bank) -> None:
        self._fingerprint.require(Fingerprint.from_proto(bank.fingerprint), "the prefill node", "the bank")

    def of(self, bank: node.Bank) -> Router:
        self.require_model_of(bank)
        if bank.adapted or not self._router:
            raise InvalidArgument("only a native bank has router layers")
        return self._router
