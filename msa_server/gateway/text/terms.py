"""A text's terms: its words without their case, accents and endings, as the hashes that shards index.

Shards store them, so a change to how they are made needs a migration that encodes banks again.
"""

import hashlib
import re
import unicodedata
from functools import lru_cache
from itertools import pairwise

from Stemmer import Stemmer

from msa_server.gateway.text.languages import ENGLISH
from msa_server.gateway.text.words import UNSPACED, words_of

# A word's script picks its stemmer, so that a question and a passage agree whatever their languages.
_LANGUAGES = {"LATIN": "english", "CYRILLIC": "russian", "GREEK": "greek", "ARABIC": "arabic", "DEVANAGARI": "hindi"}
_STEMMERS = {script: Stemmer(language, 0) for script, language in _LANGUAGES.items()}
_UNSPACED_RUN = re.compile(f"[{UNSPACED}]{{2,}}")
_ACCENTS = re.compile("[\u0300-\u036f]")
_WORDS_KEPT = 1 << 16


def stems_of(text: str) -> list[str]:
    """Of the words that carry a subject. A script without spaces also gives each pair of characters."""
    words = [word for word in words_of(text.casefold()) if word not in ENGLISH]
    pairs = [first + second for run in _UNSPACED_RUN.findall(text) for first, second in pairwise(run)]
    return [*map(stem_of, words), *pairs]


def terms_of(text: str) -> list[int]:
    return list(map(term_of, stems_of(text)))


@lru_cache(_WORDS_KEPT)
def stem_of(word: str) -> str:
    word = word.casefold()
    script = unicodedata.name(word[0], "").partition(" ")[0]
    if script == "LATIN":
        word = _ACCENTS.sub("", unicodedata.normalize("NFD", word))
    return str(_STEMMERS[script].stemWord(word)) or word if script in _STEMMERS else word


@lru_cache(_WORDS_KEPT)
def term_of(stem: str) -> int:
    """Never 0."""
    return int.from_bytes(hashlib.blake2b(stem.encode(), digest_size=8).digest(), "little", signed=True) | 1
