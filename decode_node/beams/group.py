"""Runs a beam search on as many requests as it is wide, between the engine's steps.

Each request takes one token and stops. When all have, a beam's first heir takes over its request, and
the other heirs take over those of the beams that died, with the parent's blocks.
"""

from collections.abc import Callable

from decode_node.beams.search import Beam, BeamSearch
from msa_core.engine.request import Request
from msa_core.engine.scheduler import Scheduler
from msa_core.engine.sequence import common_length
from msa_core.sampling.logprobs import TokenScores
from msa_core.sampling.params import Stopping

_ONE_TOKEN = Stopping(1)


class BeamGroup:
    def __init__(
        self, search: BeamSearch, requests: list[Request], scheduler: Scheduler[Request], on_step: Callable[[], None]
    ) -> None:
        """The requests are alike, and not yet added. `on_step` is called on the engine's thread."""
        self._search = search
        self._requests = requests
        self._scheduler = scheduler
        self._on_step = on_step
        # What lies between the prompt and the beams.
        self._opening = requests[0].tokens[requests[0].prompt.length :]
        self._holders = {search.running[0]: requests[0]}
        self._steps: dict[Request, TokenScores] = {}
        for request in requests:
            request.stopping = _ONE_TOKEN
            request.steer = self._steer
        for spare in requests[1:]:
            spare.finished = True
            spare.announced = True

    def _steer(self, request: Request, step: TokenScores) -> None:
        self._steps[request] = step
        if len(self._steps) < len(self._holders):
            return
        search = self._search
        search.most_tokens = min(search.most_tokens, request.max_length - request.prompt.length - len(self._opening))
        search.advance([self._steps.pop(self._holders[beam]) for beam in search.running])
        self._reassign()
        self._on_step()

    def _reassign(self) -> None:
        parents: dict[Beam | None, Request] = dict(self._holders.items())
        heirs = {beam.parent: beam for beam in reversed(self._search.running)}
        self._holders = {beam: parents[parent] for parent, beam in heirs.items()}
        spares = [request for request in self._requests if request not in self._holders.values()]
        for beam in self._search.running:
            if beam not in self._holders:
                spare = self._holders[beam] = spares.pop()
                spare.inherit(parents[beam.parent])
                self._continue(spare, beam)
                self._scheduler.fork(parents[beam.parent], spare)  # If it can't, it computes what it lacks.
        for beam in heirs.values():
            self._continue(self._holders[beam], beam)

    def _continue(self, request: Request, beam: Beam) -> None:
        output = self._opening + beam.token_ids
        keep = common_length(request.tokens[request.prompt.length :], output[:-1])
        self._scheduler.rewind(request, keep, output[keep:], _ONE_TOKEN)
