"""The words that carry no subject, and what they tell of a text's language."""

from msa_server.gateway.text.words import words_of


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


ENGLISH = word_set(
    """a about after all also am an and any are as at be because been before being both but by can could did do does
    doing each for from had has have having he her here hers him his how i if in into is it its just many me more most
    much my no nor not of on only or other our ours s shall she should so some such t than that the their theirs them
    then there these they this those through to too us very was we were what when where which while who whom whose why
    will with would you your yours"""
)
# The commonest of other languages in Latin letters, without those that English has too.
_FOREIGN = word_set(
    """der das den dem ein eine einer ist sind und wer wie wo wann warum welche welcher welches wurde wurden von mit im
    zu auf nicht viele hatte ich es wird kann le les une est sont et qui que quel quelle quels quand combien comment
    pourquoi du dans pour sur au avec ce il je el los las una del por para donde cuando cual se fue como di che chi dove
    quando quale sono della gli quanti nel um uma os quem onde qual foi em na het een zijn wat waar wanneer hoe welke
    niet och att vad hur vem det og hvad hva hvor hvem er jest kto gdzie kiedy jak ile nie czy kdo kde bir ve ne kim
    nedir yang apa siapa kapan dari mikä kuka missä"""
)
# Of a text's letters.
_LEAST_ASCII_SHARE = 0.75
# So few may be keywords, which have no such words in any language.
_FEW_WORDS = 4


def is_english_question(text: str) -> bool:
    words = words_of(text)
    english, foreign = _marks(words)
    return _is_in_ascii(words) and (english > foreign or (not foreign and len(words) <= _FEW_WORDS))


def may_be_english(text: str) -> bool:
    """True also for a text that shows no language, such as a table."""
    words = words_of(text)
    english, foreign = _marks(words)
    return _is_in_ascii(words) and english >= foreign


def _marks(words: list[str]) -> tuple[int, int]:
    """How many of them tell of English, and how many of another language."""
    english = sum(word.casefold() in ENGLISH for word in words)
    foreign = sum(word.casefold() in _FOREIGN or (word.islower() and not word.isascii()) for word in words)
    return english, foreign


def _is_in_ascii(words: list[str]) -> bool:
    letters = "".join(word for word in words if word.isalpha())
    return len(letters.encode("ascii", "ignore")) >= _LEAST_ASCII_SHARE * len(letters)
