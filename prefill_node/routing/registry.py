"""The routers that a prefill node has: the checkpoint's own, and the adapted ones that it has been sent."""

from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import RouterMissing
from msa_core.layers.weights import Weights
from msa_core.models.loader import Model
from msa_core.proto import node
from prefill_node.routing.router import NativeRouter, Router

_ADAPTED_KEPT = 32


class Routers:
    def __init__(self, model: Model) -> None:
        """On the worker, and before the engine's pool takes what is left of the device."""
        self._fingerprint = model.fingerprint
        # By content hash, oldest first. A native checkpoint's own is under "".
        self._routers: dict[str, Router] = {}
        if model.checkpoint.native:
            weights = Weights(model.checkpoint, model.decoder.device, model.decoder.dtype)
            self._routers[""] = NativeRouter(model.checkpoint.native, model.decoder, weights)

    def add(self, digest: str, router: Router) -> None:
        self._routers[digest] = router
        if len(self._routers) > _ADAPTED_KEPT:
            del self._routers[next(key for key in self._routers if key)]

    def require_model_of(self, bank: node.Bank) -> None:
        self._fingerprint.require(Fingerprint.from_proto(bank.fingerprint), "the prefill node", "the bank")

    def of(self, bank: node.Bank) -> Router:
        self.require_model_of(bank)
        if bank.router not in self._routers:
            raise RouterMissing(f"this prefill node hasn't loaded the router {bank.router[:12]}")
        return self._routers[bank.router]
