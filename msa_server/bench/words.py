"""Synthetic text of a given number of the server's own tokens."""

import random
from collections.abc import Awaitable, Callable, Mapping
from typing import Self

_WORDS = """time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work number night point home water room mother area money
story fact month lot right study book eye job word business side kind head house service friend father power hour game
line end member law car city name team minute idea body back parent face level office door health person art war party
result change morning reason girl moment air teacher force river bridge garden light stone road paper music
a in of to is and the""".split()  # noqa: SIM905


class Words:
    def __init__(self, costs: Mapping[str, int] | None = None) -> None:
        """`costs` has the tokens that each word takes after another. Most tokenizers take one, which is the default."""
        self._costs = costs or dict.fromkeys(_WORDS, 1)
        self._dearest = max(self._costs.values())

    @classmethod
    async def measure(cls, count_tokens: Callable[[str], Awaitable[int]]) -> Self:
        """It asks about many words at once, and about fewer only where some take more than one token."""
        lead = await count_tokens(_WORDS[0])

        async def costs_of(words: list[str]) -> dict[str, int]:
            tokens = await count_tokens(" ".join([_WORDS[0], *words])) - lead
            if len(words) == 1 or tokens <= len(words):
                return dict.fromkeys(words, max(1, tokens // len(words)))
            middle = len(words) // 2
            return await costs_of(words[:middle]) | await costs_of(words[middle:])

        return cls(await costs_of(_WORDS))

    def text(self, tokens: int, chance: random.Random) -> str:
        """Its first word has no space before it, which may make it a token or two longer or shorter."""
        words, chosen = list(self._costs), []
        while tokens > 0:
            if tokens < self._dearest:
                words = [word for word in words if self._costs[word] <= tokens] or words
            chosen.append(chance.choice(words))
            tokens -= self._costs[chosen[-1]]
        return " ".join(chosen)
