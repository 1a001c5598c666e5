"""Checks an answer against the passages that it was written from, a sentence at a time.

It compares words. It finds a quotation, a number or a name that no passage holds, and not a wrong use of one that does.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msa_server.gateway.text.names import names_in
from msa_server.gateway.text.templates import Passage
from msa_server.gateway.text.terms import stem_of, stems_of
from msa_server.gateway.text.words import sentence_spans, words_of

_QUOTATION = re.compile(
    r"""(?<!\w)(?:"([^"]+)"|\u201c([^\u201c\u201d]+)\u201d|\u00ab([^\u00ab\u00bb]+)\u00bb
    |\u201e([^\u201e\u201c]+)\u201c|'([^'\n]+)'(?!\w))|\u300c([^\u300c\u300d]+)\u300d""",
    re.VERBOSE,
)
_OMISSION = re.compile(r"\.\.\.|\u2026|\[[^][]*\]")
_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth"
_SPELLED = {
    **{word: str(value) for value, word in enumerate(f"{_UNITS} seventeen eighteen nineteen".split())},
    **{word: str(10 * value) for value, word in enumerate(_TENS.split(), 2)},
    **{word: str(value) for value, word in enumerate(_ORDINALS.split(), 1)},
}
# In an answer these are mostly no numbers at all.
_UNCOUNTED = frozenset(["one", *_ORDINALS.split()])
_NUMBER = re.compile(rf"\d+(?:[.,]\d+)*|\b(?:{'|'.join(_SPELLED)})\b", re.IGNORECASE)
_THOUSANDS = re.compile(r"(?<=\d)[,. ](?=\d{3}(?!\d))")
_LIST_NUMBER = re.compile(r"^[ \t]*\d{1,2}[.)](?=\s+\S)", re.MULTILINE)
# Sentences support a claim if together they have this share of its words.
_LEAST_SHARE = 0.4
_MOST_SOURCES = 2


class Source(NamedTuple):
    passage: Passage
    # Within the passage's text.
    start: int
    end: int


@dataclass(frozen=True)
class Claim:
    text: str
    start: int
    sources: list[Source]
    # Its quotations, numbers and names that no passage holds.
    unsupported: list[str]


class Evidence:
    def __init__(self, passages: Sequence[Passage], is_ordinary: Callable[[str], bool]) -> None:
        """`is_ordinary` tells a word that has a capital only because it opens a sentence."""
        # A citation shows its document's id, which is often a file's name that tells its subject.
        texts = [
            f"{passage.shown}\n{'' if passage.document_id.isdigit() else passage.document_id}" for passage in passages
        ]
        self._is_ordinary = is_ordinary
        self._wordings = list(map(_wording, texts))
        self._stems = {stem_of(word) for text in texts for word in words_of(text)}
        self._values = {value for text in texts for value in _values_in(text)}
        self._sentences = [
            (Source(passage, start, end), set(stems_of(passage.text[start:end])))
            for passage in passages
            for start, end in sentence_spans(passage.text)
        ]

    def check(self, answer: str, quotes: bool = True) -> list[Claim]:
        """Without `quotes`, quotation marks are only syntax, as in JSON."""
        invented = list(self._invented_quotations(answer)) if quotes else []
        unlisted = _LIST_NUMBER.sub(lambda match: " " * len(match[0]), answer)
        claims = []
        for start, end in sentence_spans(unlisted):
            sentence = answer[start:end]
            own = [quotation for place, quotation in invented if start <= place < end]
            unsupported = list(dict.fromkeys([*own, *self._invented_details(unlisted[start:end])]))
            claims.append(Claim(sentence, start, [] if unsupported else self._sources(sentence), unsupported))
        return claims

    def _invented_quotations(self, answer: str) -> Iterator[tuple[int, str]]:
        """Each with its place. One may run over several sentences, and leave words out."""
        for match in _QUOTATION.finditer(answer):
            quotation = next(filter(None, match.groups()))
            parts = [_wording(part) for part in _OMISSION.split(quotation) if words_of(part)]
            if not all(any(part in wording for wording in self._wordings) for part in parts):
                yield match.start(), quotation

    def _invented_details(self, sentence: str) -> Iterator[str]:
        for number in _NUMBER.findall(sentence):
            if number.casefold() not in _UNCOUNTED and _value(number) not in self._values:
                yield number
        for name in names_in(sentence, self._is_ordinary):
            if not all(stem_of(word) in self._stems for word in words_of(name)):
                yield name

    def _sources(self, sentence: str) -> list[Source]:
        """Each is the one that has most of what those before it lack."""
        stems = set(stems_of(sentence))
        lacking = set(stems)
        sources: list[Source] = []
        while self._sentences and len(sources) < _MOST_SOURCES:
            source, own = max(self._sentences, key=lambda entry: len(entry[1] & lacking))
            if len(own & lacking) <= len(sources):  # A further sentence must add more than a word.
                break
            sources.append(source)
            lacking -= own
        return sources if len(lacking) <= (1 - _LEAST_SHARE) * len(stems) else []


def _wording(text: str) -> str:
    return f" {' '.join(words_of(text.casefold()))} "


def _values_in(text: str) -> Iterator[str]:
    """Each number, and each part of one that may be a date or a list."""
    text = unicodedata.normalize("NFKC", text.replace("\u00bd", " 0.5"))
    for number in (*_NUMBER.findall(text), *_NUMBER.findall(_THOUSANDS.sub("", text))):
        yield _value(number)
        yield from map(_value, re.split("[.,]", _THOUSANDS.sub("", number)))


def _value(number: str) -> str:
    """The same however it is written."""
    digits = _THOUSANDS.sub("", _SPELLED.get(number.casefold(), number)).replace(",", ".")
    return (digits.rstrip("0").rstrip(".") if "." in digits else digits).lstrip("0") or "0"
