"""Chooses among a role's nodes: a prefill node by the tokens that it has queued, and a decode node by the share of
its pool that would be taken. A node that probably has the prompt's opening cached gets a bonus.

The gateway only remembers what it sent where. A wrong guess costs a cache miss.
"""

import random
from collections.abc import Sequence
from itertools import takewhile

from cachetools import LRUCache

from msa_core.kv.keys import PAGE_TOKENS, Chain
from msa_core.proto import node
from msa_server.gateway.nodes.member import Member

# Having the whole prompt outweighs one more like it in flight, and not two.
_CACHED_WEIGHT = 1.5
_PAGES_KEPT = 1 << 17


class Affinity:
    def __init__(self) -> None:
        self.hits = 0
        # By (address, process, the name of a prompt's opening).
        self._sent: LRUCache[tuple[str, int, bytes], bool] = LRUCache(_PAGES_KEPT)

    def choose(self, members: Sequence[Member], prompt: node.Prompt | None) -> Member:
        """Also notes that the chosen one will have the prompt."""
        if len(members) == 1 or prompt is None:
            return min(members, key=lambda member: _cost(member, 0, 0))
        chain = Chain.of(prompt)
        names = [chain.name(end) for end in range(PAGE_TOKENS, len(chain) + 1, PAGE_TOKENS)]

        def cached(member: Member) -> int:
            held = takewhile(lambda name: (member.address, member.status.pid, name) in self._sent, names)
            return sum(PAGE_TOKENS for _ in held)

        chosen = min(members, key=lambda member: _cost(member, slots_of(prompt), cached(member)))
        self.hits += cached(chosen) > 0
        for name in reversed(names):
            self._sent[chosen.address, chosen.status.pid, name] = True
        return chosen

    def reset(self) -> None:
        self._sent.clear()


def tokens_of(prompt: node.Prompt) -> int:
    return len(prompt.prefix_ids) + len(prompt.token_ids)


def slots_of(prompt: node.Prompt) -> int:
    """The most that it takes of a pool, with its memory."""
    return tokens_of(prompt) + prompt.memory.max_chunks


def _cost(member: Member, slots: int, cached: int) -> tuple[bool, float, float]:
    """Last comes one whose pool could never hold the prompt."""
    capacity = max(1, member.status.kv_tokens_total)
    load = member.load + slots - _CACHED_WEIGHT * cached
    return slots > capacity, load / capacity if member.status.role == "decode" else load, random.random()
