"""Launches a scheduled batch without waiting for the device: the forward pass, then sampling or routing queries."""

import time
from dataclasses import dataclass, field, replace

import numpy
from torch import Tensor

from msa_core.engine.inputs import InputBuilder
from msa_core.engine.kv_cache_manager import CacheConfig
from msa_core.engine.model_runner import ModelOutput, ModelRunner
from msa_core.engine.mtp import guess_ahead
from msa_core.engine.request import Embedded, Request
from msa_core.engine.scheduler import Batch, Run
from msa_core.engine.sequence import Status
from msa_core.handoff.exporter import Export
from msa_core.kv.cache import slots_of
from msa_core.models.packed import embed
from msa_core.sampling.decoding import Row
from msa_core.sampling.logprobs import TokenScores, logprobs_of, read_logprobs
from msa_core.sampling.sampler import Sampled
from msa_core.transport.staging import Download, upload_arrays

# A prompt is scored so many tokens at a time, since a row of logits is as wide as the vocabulary.
_SCORED_ROWS = 128


@dataclass
class Launched:
    """A batch that the device is working on."""

    batch: Batch[Request]
    began: float
    # A row for each run that completes the last stage, and one more for each token of its draft.
    sampled: Sampled | None = None
    # For each of those rows, multi-token prediction's guess at the token after the sampled one.
    guesses: Download | None = None
    # The runs that complete an earlier stage and must route, and their queries.
    routing: list[Run[Request]] = field(default_factory=list)
    queries: Download | None = None


class Executor:
    def __init__(self, runner: ModelRunner, config: CacheConfig) -> None:
        self._runner = runner
        self._decoder = runner.model.decoder
        self._inputs = InputBuilder(config, self._decoder.config.vocabulary)
        self._config = config

    def launch(self, batch: Batch[Request]) -> Launched:
        launched = Launched(batch, time.perf_counter())
        if batch.layers:
            inputs = self._inputs.build(batch.layers, batch.runs, self._graph_size(batch))
            output = self._runner.forward(inputs, _exports(batch), _images(batch))
            if batch.layers.stop == self._config.layers:
                self._score_prompts(batch, output.hidden)
                launched.sampled = self._sample(batch, output)
                if self._runner.model.mtp:
                    launched.guesses = guess_ahead(self._runner.model, batch, output, launched.sampled)
                return launched
        launched.routing = [run for run in batch.runs if run.completes and run.sequence.router]
        launched.queries = Download([self._query(run.sequence, batch.layers.stop) for run in launched.routing])
        return launched

    def _graph_size(self, batch: Batch[Request]) -> int:
        graphs = self._runner.graphs
        if not graphs or any(run.sequence.status is not Status.DECODING for run in batch.runs):
            return 0
        return graphs.size_for(sum(run.count + len(run.draft) for run in batch.runs))

    def _sample(self, batch: Batch[Request], output: ModelOutput) -> Sampled | None:
        rows = [row for run in batch.runs if run.completes for row in self._rows(run)]
        if not rows:
            return None
        hidden, edges, _ = output
        if len(rows) < len(hidden):
            hidden = hidden.index_select(0, edges.sampled_tokens)
        states = self._decoder.final_norm(hidden)
        sampled = Sampled(self._decoder.logits(states), states, rows, self._runner.token_table)
        self._runner.remember(sampled.token_ids, edges.sampled_rows)
        return sampled

    def _rows(self, run: Run[Request]) -> list[Row]:
        """One after its last token, and one after each of its draft."""
        request = run.sequence
        position = run.start + run.count + request.prompt.position_gap
        output: list[int] = []
        if request.decoding.rules:
            in_flight = [self._decoder.config.vocabulary + request.blocks.row] * request.pending
            output = request.tokens[request.prompt.length :] + in_flight
        return [Row(request.decoding, position + i, output + run.draft[:i]) for i in range(1 + len(run.draft))]

    def _query(self, request: Request, layer: int) -> Tensor:
        assert request.router
        tokens = request.router.routing_tokens
        if not layer:
            return request.router.query(layer, embed(self._runner.model, [request.tokens[i] for i in tokens]))
        slots = slots_of(request.blocks.token_blocks, self._config.block_size, 0, len(request.tokens))[tokens]
        return request.router.query(layer, self._runner.states_at(slots, cached=layer == request.keys.lower_layers))

    def _score_prompts(self, batch: Batch[Request], hidden: Tensor) -> None:
        offset = 0
        for run in batch.runs:
            request = run.sequence
            if request.prompt_logprobs is not None and request.status is Status.PREFILLING:
                # Each token's hidden state scores the next, from the first after the prefix on.
                first = max(run.start, request.prompt.prefix_tokens)
                stop = min(run.start + run.count, request.prompt.length - 1)
                for start in range(first, stop, _SCORED_ROWS):
                    token_ids = request.tokens[start + 1 : min(start + _SCORED_ROWS, stop) + 1]
                    self._score(request, hidden.narrow(0, offset + start - run.start, len(token_ids)), token_ids)
                if request.prompt_hidden_states and run.start + run.count >= request.prompt.length > run.start:
                    last = self._decoder.final_norm(hidden.narrow(0, offset + stop - run.start, 1))
                    request.prompt_scores.append(TokenScores(0, hidden_state=last[0].tolist()))
            offset += run.count + len(run.draft)

    def _score(self, request: Request, hidden: Tensor, token_ids: list[int]) -> None:
        [ids] = upload_arrays([numpy.array(token_ids, numpy.int32)], self._decoder.device)
        states = self._decoder.final_norm(hidden)
        download = Download(logprobs_of(self._decoder.logits(states), ids, request.prompt_logprobs or 0))
        scores = read_logprobs(token_ids, download.wait())
        if request.prompt_hidden_states:
            scores = [replace(each, hidden_state=state) for each, state in zip(scores, states.tolist(), strict=True)]
        request.prompt_scores += scores


def _images(batch: Batch[Request]) -> list[Embedded]:
    """The parts of images that are in the batch, by its rows."""
    parts = []
    row = 0
    for run in batch.runs:
        if run.sequence.images and run.start < run.sequence.prompt.length:
            parts.append(run.sequence.images.within(run.start, run.start + run.count, row))
        row += run.count + len(run.draft)
    return parts


def _exports(batch: Batch[Request]) -> list[Export]:
    """A prompt's KV at a layer is whole once its last token is there."""
    requests = [run.sequence for run in batch.runs if run.completes]
    return [
        Export(
            request.destination, request.extent(request.held_there, len(request.tokens)), request.blocks.memory_lengths
        )
        for request in requests
        if request.destination
    ]
