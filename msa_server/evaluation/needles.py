"""A needle-in-a-haystack bank: every document hides one code under a made-up name, so each is another's decoy."""

import hashlib
import random
import re
from collections.abc import Iterable, Iterator
from itertools import islice, product

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server.files.questions import Case

# A document is at least 200 tokens to any tokenizer of English, and is one passage.
_DOCUMENT_TOKENS = 200
_HAY_CHARACTERS = 880
_SENTENCE_CHARACTERS = 200
_SENTENCE = re.compile(
    rf"\S.{{0,{_SENTENCE_CHARACTERS}}}?[.!?](?=\s|$)|\S.{{0,{_SENTENCE_CHARACTERS}}}(?=\s|$)|\S.{{,80}}"
)
_SENTENCES_KEPT = 1 << 20
_SYLLABLES = ["".join(letters) for letters in product("bdfgklmnprstvz", "aeiou")]
# Shares no factor with the number of names, so multiplying by it gives each index a name of its own.
_SCATTER = 72_711_138_943
_NAME_SYLLABLES = 6


class Haystack:
    def __init__(self, tokens: int, hay: Iterable[str]) -> None:
        self.size = -(-tokens // _DOCUMENT_TOKENS)
        sentences = (sentence for text in hay for sentence in _SENTENCE.findall(" ".join(text.split())))
        self._sentences = list(islice(sentences, _SENTENCES_KEPT))
        if not self._sentences:
            raise InvalidArgument("the haystack has no text")
        self.digest = hashlib.sha256("".join(self._sentences).encode()).hexdigest()[:6]

    def documents(self) -> Iterator[api.Document]:
        """The same each time, and a smaller bank is the start of a larger."""
        for index in range(self.size):
            chance, (name, code) = random.Random(index), _needle(index)
            sentences: list[str] = []
            while sum(map(len, sentences)) < _HAY_CHARACTERS:
                sentences.append(chance.choice(self._sentences))
            sentences.insert(chance.randint(0, len(sentences)), f"The access code for {name} is {code}.")
            yield api.Document(id=f"needle-{index}", text=" ".join(sentences))

    def cases(self, count: int) -> list[Case]:
        """Spread evenly from the first document to the last."""
        indices = sorted({step * (self.size - 1) // max(1, count - 1) for step in range(min(count, 1 << 20))})
        needles = ((index, *_needle(index)) for index in indices)
        return [Case(f"What is the access code for {name}?", [code], [f"needle-{i}"]) for i, name, code in needles]


def _needle(index: int) -> tuple[str, str]:
    number, syllables = (index + 1) * _SCATTER, []
    for _ in range(_NAME_SYLLABLES):
        number, digit = divmod(number, len(_SYLLABLES))
        syllables.append(_SYLLABLES[digit])
    name = f"{''.join(syllables[::2])} {''.join(syllables[1::2])}".title()
    return name, str(random.Random(name).randrange(100_000, 1_000_000))
