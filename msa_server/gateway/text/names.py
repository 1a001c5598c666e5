"""Finds names by their capitals."""

from collections.abc import Callable, Iterator

from msa_server.gateway.text.languages import ENGLISH
from msa_server.gateway.text.words import WORD, sentence_spans

# What may stand between two words of one name.
_JOINTS = (" ", "-", "'", "\u2019")


def names_in(text: str, is_ordinary: Callable[[str], bool] = lambda word: False) -> list[str]:
    """A sentence's first word has a capital anyway, so it begins no name if it `is_ordinary`."""
    return [name for start, end in sentence_spans(text) for name in _in_sentence(text[start:end], is_ordinary)]


def _in_sentence(sentence: str, is_ordinary: Callable[[str], bool]) -> Iterator[str]:
    spans: list[list[int]] = []
    is_first = True
    for match in WORD.finditer(sentence):
        word = match[0]
        is_name = word[0].isupper() and word.casefold() not in ENGLISH and not (is_first and is_ordinary(word))
        is_first = is_first and word.isdigit()  # A list's number comes before the first word.
        if not is_name:
            continue
        if spans and sentence[spans[-1][1] : match.start()] in _JOINTS:
            spans[-1][1] = match.end()
        else:
            spans.append(list(match.span()))
    return (sentence[start:end] for start, end in spans)
