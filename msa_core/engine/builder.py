"""Builds an engine for a prefill node, a decode node, or both."""

import asyncio
import math

from msa_core.engine.core import EngineCore
from msa_core.engine.engine import Engine
from msa_core.engine.kv_cache_manager import KVCacheManager
from msa_core.engine.model_runner import ModelRunner, kv_layout
from msa_core.engine.outbox import Outbox
from msa_core.engine.policy import PREFILL_FIRST_SECONDS, Policy
from msa_core.engine.request import Request
from msa_core.engine.scheduler import Scheduler, SchedulerConfig
from msa_core.engine.sizing import cache_config, step_tokens
from msa_core.engine.speculator import Speculator
from msa_core.engine.stats import Counters
from msa_core.engine.warmup import warm_up
from msa_core.errors import InvalidArgument, quoted
from msa_core.models.loader import Model
from msa_core.runtime.worker import Worker
from msa_core.settings import NodeSettings

# A GPU computes about so many tokens in the time that it takes to read the weights once.
_FREE_TOKENS_ON_GPU = 256


async def start_engine(
    model: Model,
    settings: NodeSettings,
    worker: Worker,
    *,
    prefills: bool,
    decodes: bool,
    speculator: Speculator | None = None,
) -> Engine:
    """Its pool takes what the weights leave. It returns with its kernels compiled and its graphs captured."""
    policy = Policy.named(settings.scheduling)
    if settings.kv_dtype not in ("auto", "int8"):
        raise InvalidArgument(f"the KV dtype must be auto or int8, not {quoted(settings.kv_dtype)}")
    int8 = settings.kv_dtype == "int8"
    on_gpu = model.decoder.device.type == "cuda"
    outbox = Outbox(asyncio.get_running_loop())

    def build() -> EngineCore:
        cache = cache_config(model, settings, kv_layout(model, int8, prefills), swaps=decodes)
        scheduling = SchedulerConfig(
            role="decode" if decodes else "prefill",
            step_tokens=step_tokens(model, settings),
            watermark=int(settings.kv_watermark * cache.blocks) * decodes,
            max_waiting=settings.max_waiting,
            decode_patience=PREFILL_FIRST_SECONDS if policy is Policy.PREFILL_FIRST else -math.inf,
            free_tokens=_FREE_TOKENS_ON_GPU if on_gpu else SchedulerConfig.free_tokens,
        )
        runner = ModelRunner(model, cache.blocks, cache.max_sequences, int8, prefills)
        if on_gpu:
            warm_up(runner, cache, prefills)
            if decodes and settings.cuda_graphs and model.attention.capturable and model.group.size == 1:
                runner.capture_graphs()
        counters = Counters()
        scheduler = Scheduler[Request](KVCacheManager(cache, counters), scheduling, counters)
        overlaps = on_gpu and (speculator is None or speculator.overlaps)
        return EngineCore(scheduler, runner, outbox, counters, speculator, overlaps, worker.explain)

    return Engine(await worker.run(build), policy, worker)
