"""Texts as words and sentences, for reranking and for made-up questions."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from msa_server.gateway.text.tokenizer import Tokenizer

# Thai, Lao, Burmese, Khmer, kana and Han have no spaces, so each of their characters is a word.
UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Marks that \w leaves out: accents, and the vowels of Hebrew, Arabic and the Indic scripts.
_MARKS = r"\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(rf"[{UNSPACED}]|(?:[^\W_{UNSPACED}]|[{_MARKS}]){{1,40}}")
_SENTENCE_END = re.compile(r"(?<=[.!?\u061f\u0964])\s+(?![\sa-z0-9])|(?<=[\u3002\uff01\uff1f])|\n\s*\n|\n(?=[-*#|] )")
# These bound a reranking's memory. A long question keeps its end.
_QUESTION_WORDS, _PASSAGE_WORDS = 96, 2048
_WORDS_KEPT = 1 << 16


def words_of(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text))


def sentences_of(text: str) -> list[str]:
    """A line break ends one only before another, a list's item, a heading or a table's row: prose may be wrapped."""
    return [sentence for part in _SENTENCE_END.split(text) if (sentence := part.strip())]


@dataclass(frozen=True)
class IndexedWords:
    # The tokens of each distinct word.
    token_ids: list[list[int]]
    # Each text, as indices into `token_ids`.
    questions: list[list[int]]
    passages: list[list[int]]


class Lexicon:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokens = lru_cache(_WORDS_KEPT)(lambda word: tokenizer.ids(f" {word}") or [0])

    def index(self, questions: Iterable[str], passages: Iterable[str]) -> IndexedWords:
        """Case is folded, because a model's tokens would tell it apart."""
        known: dict[str, int] = {}

        def indices(words: Sequence[str]) -> list[int]:
            return [known.setdefault(word, len(known)) for word in words]

        asked = [indices(words_of(text.casefold())[-_QUESTION_WORDS:]) for text in questions]
        read = [indices(words_of(text.casefold())[:_PASSAGE_WORDS]) for text in passages]
        return IndexedWords(list(map(self._tokens, known)), asked, read)
