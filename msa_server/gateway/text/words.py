"""Texts as words and sentences."""

import re
import unicodedata

# Thai, Lao, Burmese, Khmer, kana and Han have no spaces, so each of their characters is a word.
UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Marks that \w leaves out: accents, and the vowels of Hebrew, Arabic and the Indic scripts.
_MARKS = r"\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
WORD = re.compile(rf"[{UNSPACED}]|(?:[^\W_{UNSPACED}]|[{_MARKS}]){{1,40}}")
_SENTENCE_END = re.compile(r"(?<=[.!?\u061f\u0964])\s+(?![\sa-z0-9])|(?<=[\u3002\uff01\uff1f])|\n\s*\n|\n(?=[-*#|] )")


def words_of(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFKC", text))


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """A line break ends one only before another, a list's item, a heading or a table's row: prose may be wrapped."""
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    spans = []
    for start, end in zip([0, *ends], [*ends, len(text)], strict=True):
        part = text[start:end]
        if part.strip():
            spans.append((end - len(part.lstrip()), start + len(part.rstrip())))
    return spans


def sentences_of(text: str) -> list[str]:
    return [text[start:end] for start, end in sentence_spans(text)]
