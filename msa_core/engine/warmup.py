"""Runs every kernel once before a node reports ready, so that no request waits for one to compile or load."""

import numpy

from msa_core.engine.inputs import InputBuilder
from msa_core.engine.kv_cache_manager import CacheConfig
from msa_core.engine.model_runner import ModelRunner
from msa_core.engine.scheduler import Run
from msa_core.engine.sequence import BlockTable, bare_sequence
from msa_core.models import packed
from msa_core.sampling.decoding import Decoding, Report, Row, Rules
from msa_core.sampling.params import Penalties, Sampling
from msa_core.sampling.sampler import Sampled

# A decode step, a draft, and a prompt.
_RUN_LENGTHS = (1, 4, 256)
_EVERY_FEATURE = Decoding(
    Sampling(temperature=1.0, top_p=0.9, top_k=8, min_p=0.01),
    Rules(Penalties(1.1, 0.1, 0.1, {0: 1.0}), numpy.zeros(1, numpy.int32), min_tokens=2, end_token_ids=(0,)),
    Report(logprobs=1, candidates=2),
)


def warm_up(runner: ModelRunner, config: CacheConfig, encodes: bool) -> None:
    """It writes to the pool's first blocks, which nothing holds yet."""
    model = runner.model
    builder = InputBuilder(config, model.decoder.config.vocabulary)
    for length in _RUN_LENGTHS:
        length = min(length, config.blocks * config.block_size)
        blocks = list(range(-(-length // config.block_size)))
        sequence = bare_sequence([0] * length, BlockTable(0, [], blocks, [0] * config.layers))
        run = Run(sequence, sequence.epoch, start=0, count=length, completes=True)
        hidden = runner.forward(builder.build(range(config.layers), [run])).hidden
        states = model.decoder.final_norm(hidden[-1:])
        Sampled(model.decoder.logits(states), states, [Row(_EVERY_FEATURE, length, [0])], runner.token_table).wait()
        if encodes:
            packed.run_layer(model, 0, [length], True, packed.embed(model, sequence.tokens))
