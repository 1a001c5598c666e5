"""The steps of fitting a router, each a background job that gives way to questions."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from msa_core.errors import InvalidArgument
from msa_core.models.loader import Model
from msa_core.proto import api, node
from msa_core.rpc.services import Stream
from msa_core.runtime.worker import Worker
from prefill_node.adapting.exam import Exam
from prefill_node.adapting.sample import Sample
from prefill_node.adapting.training import train
from prefill_node.adapting.whitening import fit
from prefill_node.encoding.encoder import batch_tokens, packs
from prefill_node.routing.router import AdaptedRouter


class Fitting:
    def __init__(self, model: Model, worker: Worker, request: node.FitRouterRequest, held_out: int = 0) -> None:
        """The last `held_out` passages teach it nothing."""
        _check(model, request, held_out)
        self._model = model
        self._run = worker.run_in_background
        self._pause = worker.pause
        self._request = request
        self._taught = len(request.passages) - held_out
        self._lessons = {index: example for index, example in enumerate(request.examples) if not example.held_out}

    async def read(self, also: Sequence[int] = ()) -> Stream[int]:
        """Runs the model, as far as the request's layers and these. Yields the tokens done."""
        request, done = self._request, 0
        self._sample = sample = await self._run(Sample, self._model, sorted({*request.layers, *also}), self._pause)
        passages = [passage.ids for passage in request.passages]
        prompts = [[*request.prefix_ids, *example.token_ids] for example in request.examples]
        parts: list[tuple[Sequence[Sequence[int]], partial[None]]] = [
            (passages[: self._taught], partial(sample.read_passages, counted=True)),
            (passages[self._taught :], partial(sample.read_passages, counted=False)),
            (prompts, partial(sample.read_questions, prefix=len(request.prefix_ids))),
        ]
        for sequences, read in parts:
            for span in packs(sequences, batch_tokens(self._model)):
                await self._run(read, sequences[span])
                yield (done := done + sum(map(len, sequences[span])))
        if sample.tokens < 2:
            raise InvalidArgument("there is no text to fit a router on")

    async def fit(self) -> dict[int, Tensor]:
        request = self._request
        how = (self._taught, list(self._lessons), request.heads, request.head_dim)
        return {layer: await self._run(fit, self._sample, layer, *how) for layer in sorted(request.layers)}

    async def tune(
        self, current: AdaptedRouter, choose: int, steps: int
    ) -> tuple[list[api.RouterTrial], dict[int, Tensor] | None]:
        """The trials, and the best router unless that is the current one."""
        examples, run = self._request.examples, self._run
        tests = {index: example for index, example in enumerate(examples) if example.held_out}
        if not tests or not self._lessons:
            raise InvalidArgument("tuning a router needs examples to learn from, and others to measure on")
        practice = await run(Exam, self._sample, self._lessons, self._taught)
        final = await run(Exam, self._sample, tests, len(self._request.passages))

        fitted = await self.fit()
        if choose:
            states = {layer: await run(practice.states, layer, matrix) for layer, matrix in fitted.items()}
            scores = {layer: await run(practice.scores, *pair) for layer, pair in states.items()}
            fitted = {layer: fitted[layer] for layer in await run(practice.choose, scores, choose)}
        routers = {"current": current.matrices, "fitted": fitted}
        if steps:
            routers["trained"] = {n: await run(train, practice, n, m, steps, self._pause) for n, m in fitted.items()}
        trials = [await run(final.trial, name, matrices) for name, matrices in routers.items()]
        best = max(trials, key=lambda trial: trial.mrr)
        best.kept = True
        return trials, None if best is trials[0] else routers[best.name]


def _check(model: Model, request: node.FitRouterRequest, held_out: int) -> None:
    depth, hidden = model.decoder.config.depth, model.decoder.config.hidden_size
    if not request.layers or not all(0 <= layer < depth for layer in request.layers):
        raise InvalidArgument(f"router layers must be between 0 and {depth - 1}")
    if request.heads < 1 or request.head_dim < 1 or request.heads * request.head_dim > hidden:
        raise InvalidArgument(f"{request.heads} router heads of {request.head_dim} don't fit a hidden size of {hidden}")
    if not 0 <= held_out <= len(request.passages):
        raise InvalidArgument("more passages are held out than there are")
    for ids in (
        *(p.ids for p in request.passages),
        *(e.token_ids for e in request.examples),
        request.prefix_ids or [0],
    ):
        model.checkpoint.require_tokens(ids)
    for example in request.examples:
        count = len(request.passages) - held_out * (not example.held_out)
        needs = [need.indices for need in example.relevant]
        if not needs or not all(need and 0 <= min(need) <= max(need) < count for need in needs):
            raise InvalidArgument("an example must name passages of the sample, and only a held-out one held-out ones")
