"""Holds the measured speeds against what the card's measured bandwidth and arithmetic allow."""

from benchmarks.device.workload import Figures, Workload


def shares(figures: Figures, workload: Workload) -> Figures:
    """Those whose two sides were both measured."""
    speeds = {name: value for name, value in figures.items() if isinstance(value, float)}
    # By the ratio's name: a figure's name, and what that is held against.
    ratios = {}
    if "transformers_tokens_per_second" in speeds:
        baseline = speeds["transformers_tokens_per_second"]
        ratios["decode_1_times_transformers"] = ("decode_1_tokens_per_second", baseline)
    if "bandwidth_gb_per_second" in speeds:
        bandwidth = speeds["bandwidth_gb_per_second"]
        for streams in workload.stream_counts:
            limit = _decode_limit(workload, streams, bandwidth * 1e9)
            ratios[f"decode_{streams}_share_of_limit"] = (f"decode_{streams}_tokens_per_second", limit)
        limit = speeds["bfloat16_tflop_per_second"] * 1e12 / (2 * workload.shape.layer_parameters)
        ratios["prefill_share_of_limit"] = ("prefill_tokens_per_second", limit)
        ratios["routing_share_of_bandwidth"] = ("routing_gb_per_second", bandwidth)
    return {name: speeds[figure] / against for name, (figure, against) in ratios.items() if figure in speeds}


def _decode_limit(workload: Workload, streams: int, bytes_per_second: float) -> float:
    """Tokens a second, if a step took no longer than reading the weights and every stream's KV."""
    kv_bytes = streams * workload.context_tokens * workload.shape.kv_bytes_per_token
    return streams * bytes_per_second / (workload.shape.weight_bytes + kv_bytes)
