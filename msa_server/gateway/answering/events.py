"""What answering a question yields, in the order that it happens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeAlias

from msa_core.routing import Selections
from msa_server.gateway.answering.found import Found
from msa_server.gateway.nodes.results import Scores
from msa_server.gateway.text.conversation import Call
from msa_server.gateway.text.support import Claim
from msa_server.gateway.text.templates import Passage


class Finish(Enum):
    STOP = auto()
    LENGTH = auto()
    NO_ANSWER = auto()
    MAX_ROUNDS = auto()
    MAX_INJECTED_TOKENS = auto()
    NOTHING_RELEVANT = auto()
    TOOL_CALLS = auto()


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Routed:
    """One round of routing."""

    selections: Selections


@dataclass(frozen=True)
class Ranked:
    """The end of an adapted search."""

    found: Found


@dataclass(frozen=True)
class Judged:
    """The chance that the bank holds an answer."""

    relevance: float


@dataclass(frozen=True)
class Cited:
    passage: Passage


@dataclass(frozen=True, slots=True)
class Delta:
    """More of one choice's text, or of its reasoning."""

    text: str = ""
    reasoning: str = ""
    choice: int = 0
    token_ids: Sequence[int] = ()
    scores: Sequence[Scores] = ()


@dataclass(frozen=True)
class Called:
    """A part of the tool call at `position` among a choice's."""

    choice: int
    position: int
    part: Call


@dataclass(frozen=True)
class Checked:
    """A sentence of the first choice, held against the cited passages."""

    claim: Claim


@dataclass
class Completion:
    """One sample or beam. It is filled in as it is written."""

    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: list[Scores] = field(default_factory=list)
    finish: Finish = Finish.LENGTH
    beam_score: float | None = None
    unsupported: list[str] = field(default_factory=list)
    calls: Sequence[Call] = ()


@dataclass(frozen=True)
class Finished:
    """The last event."""

    finish: Finish
    transcript: str = ""
    completions: Sequence[Completion] = ()


Event: TypeAlias = Notice | Routed | Ranked | Judged | Cited | Delta | Called | Checked | Finished
