"""Questions made out of passages: some words of a short span, a few strays, and a question's frame."""

import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msa_server.gateway.text.words import UNSPACED, words_of

_SPAN_WORDS = 16
_KEPT_SHARE = 0.5
_MOST_STRAYS = 3
# Before text in another language they are one more stray.
_OPENINGS = (
    *("What is", "What was", "What are", "What did", "What does", "What kind of", "Which", "Who", "Who was"),
    *(
        "When did",
        "When was",
        "In what year did",
        "Where is",
        "Where did",
        "Why did",
        "How did",
        "How many",
        "How much",
    ),
)
_NEEDLESS_SPACE = re.compile(rf"(?<=[{UNSPACED}]) (?=[{UNSPACED}])")


class Span(NamedTuple):
    passage: int
    words: list[str]


def spans_of(texts: Sequence[str]) -> list[Span]:
    """They don't overlap, so some can be held out. Shuffled, the same way each time."""
    spans = [
        Span(index, words[start : start + _SPAN_WORDS])
        for index, words in enumerate(map(words_of, texts))
        for start in range(0, len(words), _SPAN_WORDS)
        if not start or len(words) - start >= _SPAN_WORDS // 2
    ]
    random.Random(0).shuffle(spans)
    return spans


def questions_of(spans: Sequence[Span], count: int, most_each: int) -> Iterator[tuple[str, int]]:
    """Each with the passage that it came from."""
    chance = random.Random(1)
    for index in range(min(count, most_each * len(spans))):
        span = spans[index % len(spans)]
        words = [word for word in span.words if chance.random() < _KEPT_SHARE] or span.words[:]
        for _ in range(chance.randint(1, _MOST_STRAYS)):
            words.insert(chance.randint(0, len(words)), chance.choice(chance.choice(spans).words))
        yield f"{chance.choice(_OPENINGS)} {_NEEDLESS_SPACE.sub('', ' '.join(words))}?", span.passage
