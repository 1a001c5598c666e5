"""Runs a checkpoint's layer for multi-token prediction after each step, so that its KV is cached and handed over.

Its KV for a token depends on the next token too, which no cache key covers. So after a cached prefix or a rewind one
slot may be of another text. That can only cost a guess.
"""

import numpy

from msa_core.engine.model_runner import ModelOutput
from msa_core.engine.request import Request
from msa_core.engine.scheduler import Batch
from msa_core.models.loader import Model
from msa_core.sampling.sampler import Sampled
from msa_core.transport.staging import Download, upload_arrays


def guess_ahead(model: Model, batch: Batch[Request], output: ModelOutput, sampled: Sampled | None) -> Download | None:
    """For each sampled token, the likeliest one after it."""
    assert model.mtp and output.context
    known: list[int] = []
    for run in batch.runs:
        tokens = run.sequence.tokens[run.start + 1 : run.start + run.count + 1]
        known += tokens + [0] * (run.count + len(run.draft) - len(tokens))
    [following] = upload_arrays([numpy.array(known, numpy.int32)], model.decoder.device)
    rows = output.edges.sampled_tokens.long()
    if sampled:
        following.index_copy_(0, rows, sampled.token_ids.int())
    states = model.mtp.look_ahead(output.hidden, following, *output.context)
    return Download([model.decoder.logits(states.index_select(0, rows)).argmax(-1)]) if sampled else None
