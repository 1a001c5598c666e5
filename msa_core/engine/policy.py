"""Whose work goes first.

Work is ranked by a time: when its request arrived, moved by a bounded amount. So whatever waits is
overtaken only by what arrives within that amount, and nothing starves.
"""

import time
from enum import StrEnum

from msa_core.errors import InvalidArgument, quoted
from msa_core.proto import node

# The wait that one step of priority is worth.
PRIORITY_SECONDS = 10.0
# How long work for a request that has begun answering gives way to those that haven't.
PREFILL_FIRST_SECONDS = 1.0


class Policy(StrEnum):
    FCFS = "fcfs"
    PREFILL_FIRST = "prefill-first"
    PRIORITY = "priority"

    @classmethod
    def named(cls, name: str) -> "Policy":
        if name not in list(cls):
            raise InvalidArgument(f"the scheduling policy must be one of {', '.join(cls)}, not {quoted(name)}")
        return cls(name)

    def rank(self, urgency: node.Urgency) -> float:
        """Lower goes first."""
        if urgency.priority and self is not Policy.PRIORITY:
            raise InvalidArgument(f"a priority needs nodes with --scheduling priority, and this one has {self}")
        if self is Policy.PREFILL_FIRST:
            return time.monotonic() + PREFILL_FIRST_SECONDS * urgency.begun
        return time.monotonic() - urgency.age_seconds + PRIORITY_SECONDS * urgency.priority
