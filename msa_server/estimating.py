"""How fast a planned cluster is at measured speeds, and how many nodes a rate and its latency objectives take.

Requests are of one round, arrive at random and spread evenly. A node is as fast on several devices as on one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from msa_core.errors import InvalidArgument
from msa_server.planning import Demand, Plan
from msa_server.speeds import Speeds

# No role is planned to be busier than this, whatever the objectives.
_MOST_UTILIZATION = 0.8
# The time to the first token is that of all but this share of the requests.
_TAIL = 0.1
_MOST_NODES = 100_000


class Requests(NamedTuple):
    # The layers that each routes at.
    layers: int
    prompt_tokens: int
    answer_tokens: int


class Objectives(NamedTuple):
    rate: float
    ttft_seconds: float
    tpot_seconds: float


@dataclass(frozen=True)
class Estimate:
    # The device that the speeds were measured on.
    device: str
    encode_seconds: float
    requests_per_second: float
    # The most that each role allows.
    by_role: dict[str, float]
    # At a given rate.
    ttft_seconds: float | None = None
    tpot_seconds: float | None = None


def estimate(plan: Plan, speeds: Speeds, requests: Requests, rate: float | None = None) -> Estimate:
    nodes = {role.role: role.nodes for role in plan.roles}
    seconds = _seconds_by_role(plan, speeds, requests)
    by_role = {role: nodes[role] / each for role, each in seconds.items()}
    found = Estimate(speeds.device, plan.tokens / speeds.encode / nodes["prefill"], min(by_role.values()), by_role)
    if not rate:
        return found
    ttft = _latency(seconds["memory"] / plan.shards, rate / plan.replicas)
    ttft += _latency(seconds["prefill"], rate / nodes["prefill"])
    return replace(
        found, ttft_seconds=ttft, tpot_seconds=_step(speeds, rate / nodes["decode"] * requests.answer_tokens)
    )


def scaled_for(
    objectives: Objectives, plan_for: Callable[[Demand], Plan], demand: Demand, speeds: Speeds, requests: Requests
) -> Plan:
    """The plan for `demand`, with the fewest further nodes that meet the objectives."""
    plan = plan_for(demand)
    seconds = _seconds_by_role(plan, speeds, requests)
    rate, scan = objectives.rate, seconds["memory"] / plan.shards
    _require_reachable("--ttft", objectives.ttft_seconds, scan + seconds["prefill"])
    _require_reachable("--tpot", objectives.tpot_seconds, _step(speeds, 0))

    def fewest(work_seconds: float, is_enough: Callable[[int], bool]) -> int:
        least = max(1, math.ceil(rate * work_seconds / _MOST_UTILIZATION))
        if count := next(filter(is_enough, range(least, _MOST_NODES)), 0):
            return count
        raise InvalidArgument(f"that rate and those objectives take more than {_MOST_NODES:,} nodes of one role")

    # Routing and prefill each get a share of the objective as large as their own time.
    stretch = objectives.ttft_seconds / (scan + seconds["prefill"])
    replicas = fewest(scan, lambda count: _latency(scan, rate / count) <= scan * stretch)
    prompt = seconds["prefill"]
    prefill = fewest(prompt, lambda count: _latency(prompt, rate / count) <= prompt * stretch)
    tokens = rate * requests.answer_tokens
    decode = fewest(seconds["decode"], lambda count: _step(speeds, tokens / count) <= objectives.tpot_seconds)

    answering = math.ceil(tokens * _step(speeds, tokens / decode))
    plan = plan_for(replace(demand, concurrency=max(demand.concurrency, answering)))
    replicas = max(replicas, plan.replicas)
    needed = {"memory": plan.shards * replicas, "prefill": prefill, "decode": decode}
    roles = [replace(role, nodes=max(role.nodes, needed.get(role.role, 0))) for role in plan.roles]
    return replace(plan, replicas=replicas, roles=roles)


def _seconds_by_role(plan: Plan, speeds: Speeds, requests: Requests) -> dict[str, float]:
    """What one request takes of all of a role's nodes together."""
    return {
        "memory": plan.chunks * requests.layers / speeds.scan,
        "prefill": requests.prompt_tokens / speeds.prefill + speeds.search_seconds,
        "decode": requests.answer_tokens / speeds.decode,
    }


def _latency(seconds: float, rate: float) -> float:
    """On one node that takes `seconds` for each request: that, and the tail of the wait in an M/D/1 queue."""
    busy = seconds * rate
    if busy >= 1:
        return math.inf
    return seconds + seconds / (2 * (1 - busy)) * math.log(max(1.0, busy / _TAIL))


def _step(speeds: Speeds, tokens_per_second: float) -> float:
    """A decode node's step at that throughput. It takes a fixed time, and as much again for each answer in it."""
    alone, full = 1 / speeds.decode_alone, speeds.decode_batch / speeds.decode
    each = max(0.0, full - alone) / (speeds.decode_batch - 1)
    spare = 1 - each * tokens_per_second
    return alone / spare if spare > 0 else math.inf


def _require_reachable(name: str, objective: float, idle_seconds: float) -> None:
    if objective <= idle_seconds:
        raise InvalidArgument(f"no number of nodes meets {name}: on idle ones it takes {1000 * idle_seconds:,.1f} ms")
