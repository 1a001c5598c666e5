"""Chooses among a role's nodes: by load, less a bonus for probably having the prompt's opening cached.

The gateway only remembers what it sent where. A wrong guess costs a cache miss.
"""

import random
from collections.abc import Sequence
from itertools import takewhile

from cachetools import LRUCache

from msa_core.kv.keys import PAGE_TOKENS, Chain
from msa_core.proto import node
from msa_server.gateway.nodes.member import Member

# Having the whole prompt outweighs one more request in flight, and not two.
_WHOLE_PROMPT_LOAD = 1.5
_PAGES_KEPT = 1 << 17


class Affinity:
    def __init__(self) -> None:
        self.hits = 0
        # By (address, process, the name of a prompt's opening).
        self._sent: LRUCache[tuple[str, int, bytes], bool] = LRUCache(_PAGES_KEPT)

    def choose(self, members: Sequence[Member], prompt: node.Prompt | None) -> Member:
        """Also notes that the chosen one will have the prompt."""
        if len(members) == 1 or prompt is None:
            return min(members, key=lambda member: (member.load, random.random()))
        chain = Chain.of(prompt)
        names = [chain.name(end) for end in range(PAGE_TOKENS, len(chain) + 1, PAGE_TOKENS)]

        def share(member: Member) -> float:
            held = takewhile(lambda name: (member.address, member.status.pid, name) in self._sent, names)
            return sum(PAGE_TOKENS for _ in held) / len(chain)

        chosen = min(members, key=lambda member: (member.load - _WHOLE_PROMPT_LOAD * share(member), random.random()))
        self.hits += share(chosen) > 0
        for name in reversed(names):
            self._sent[chosen.address, chosen.status.pid, name] = True
        return chosen

    def reset(self) -> None:
        self._sent.clear()
