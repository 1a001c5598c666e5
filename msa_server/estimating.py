"""How long a planned cluster takes to encode its bank, and how many requests it serves, at measured speeds."""

from dataclasses import dataclass

from msa_server.planning import Plan
from msa_server.speeds import Speeds


@dataclass(frozen=True)
class Estimate:
    # The device that the speeds were measured on.
    device: str
    encode_seconds: float
    requests_per_second: float
    # The most that each role allows.
    by_role: dict[str, float]


def estimate(plan: Plan, speeds: Speeds, layers: int, prompt_tokens: int, answer_tokens: int) -> Estimate:
    """For requests of one round, which route at so many `layers`. A node is as fast on several devices as on one."""
    nodes = {role.role: role.nodes for role in plan.roles}
    seconds = {
        "memory": plan.chunks * layers / speeds.scan,
        "prefill": prompt_tokens / speeds.prefill + speeds.search_seconds,
        "decode": answer_tokens / speeds.decode,
    }
    by_role = {role: nodes[role] / each for role, each in seconds.items()}
    return Estimate(speeds.device, plan.tokens / speeds.encode / nodes["prefill"], min(by_role.values()), by_role)
