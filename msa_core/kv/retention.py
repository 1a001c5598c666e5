"""Which cached entry goes first: the least recently used, and those that a session keeps last."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, NamedTuple, Self, TypeVar

from msa_core.proto import api

Key = TypeVar("Key", bound=Hashable)

MAX_SESSIONS = 4096


class Session(NamedTuple):
    id: str
    seconds: float

    @classmethod
    def from_proto(cls, message: api.Session) -> Self | None:
        """Between the gateway and the nodes, no time limit means none."""
        return cls(message.id, message.ttl_seconds or math.inf) if message.id else None


class Retention(Generic[Key]):
    """Orders the entries that nothing is using."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._ordinary: OrderedDict[Key, None] = OrderedDict()
        self._kept: OrderedDict[Key, None] = OrderedDict()
        self._keepers: Counter[Key] = Counter()
        self._sessions: dict[str, tuple[float, list[Key]]] = {}
        self._next_expiry = math.inf

    def __len__(self) -> int:
        return len(self._ordinary) + len(self._kept)

    @property
    def sessions(self) -> int:
        """Any thread may ask."""
        now = self._clock()
        return sum(expires > now for expires, _ in list(self._sessions.values()))

    def rest(self, key: Key) -> None:
        """Makes it the most recently used."""
        self.take(key)
        (self._kept if key in self._keepers else self._ordinary)[key] = None

    def take(self, key: Key) -> None:
        self._ordinary.pop(key, None)
        self._kept.pop(key, None)

    def evict(self) -> Key:
        self._expire()
        return (self._ordinary or self._kept).popitem(last=False)[0]

    def keep(self, session: Session, keys: Iterable[Key]) -> None:
        """In place of what the session kept before. Those that come first in `keys` are evicted first."""
        self.end(session.id)
        if len(self._sessions) >= MAX_SESSIONS:
            self.end(min(self._sessions, key=lambda id: self._sessions[id][0]))
        expires, kept = self._clock() + session.seconds, list(keys)
        self._sessions[session.id], self._next_expiry = (expires, kept), min(self._next_expiry, expires)
        self._keepers.update(kept)
        for key in kept:
            if key in self._ordinary:
                self.rest(key)

    def end(self, id: str) -> list[Key] | None:
        """Returns the keys that no session keeps any more, which are now ordinary. None if there is no such session."""
        self._expire()
        return self._end(id) if id in self._sessions else None

    def _end(self, id: str) -> list[Key]:
        released = []
        for key in self._sessions.pop(id)[1]:
            self._keepers[key] -= 1
            if not self._keepers[key]:
                del self._keepers[key]
                released.append(key)
                if key in self._kept:
                    self.rest(key)
        return released

    def end_all(self) -> None:
        for id in list(self._sessions):
            self.end(id)

    def _expire(self) -> None:
        if (now := self._clock()) >= self._next_expiry:
            for id in [id for id, (expires, _) in self._sessions.items() if expires <= now]:
                self._end(id)
            self._next_expiry = min((expires for expires, _ in self._sessions.values()), default=math.inf)
