"""Tells the messages that no search would serve: a greeting, and a request to summarise a document."""

import re
from typing import NamedTuple

from msa_server.gateway.text.languages import ENGLISH, word_set
from msa_server.gateway.text.words import words_of

_HELLO = "Hello! Ask me anything about your documents."
# By reply, what calls for it.
_COURTESIES = {
    _HELLO: "hello|hi|hey|hiya|howdy|greetings|good (morning|afternoon|evening|day)|how are you( doing)?",
    "You're welcome.": "thanks?( you)?|thx|cheers|many thanks",
    "Goodbye!": "bye|goodbye|good night|see you",
    "Hallo!": "hallo|guten (morgen|tag|abend)|servus|moin",
    "Gern geschehen.": "danke( schön)?|vielen dank",
    "Bonjour !": "bonjour|bonsoir|salut",
    "De rien.": "merci( beaucoup)?",
    "¡Hola!": "hola|buenos días|buenas (tardes|noches)",
    "De nada.": "(muchas )?gracias|obrigad[oa]",
    "Ciao!": "ciao|buongiorno|buonasera",
    "Olá!": "olá|bom dia|boa tarde",
    "Здравствуйте!": "привет|здравствуй(те)?|добрый (день|вечер)|доброе утро",
    "Пожалуйста.": "спасибо",
    "你好。": "[你您] 好",
    "こんにちは。": "こ ん に ち は",
}
_PADDING = "there|again|all|everyone|ok|okay|great|so much|very much|a lot|today|how are you( doing)?"
_COURTESY_PATTERNS = {
    reply: re.compile(f"((ok|okay|great) )?({words})( ({_PADDING}))*") for reply, words in _COURTESIES.items()
}
_COURTESY_CHARACTERS = 80

_SUMMARY = re.compile(
    r"""^\W*(?:(?:please|kindly|briefly|now|can|could|would|will|you|give|write|make|provide|me|us|i|need|want|an?
        |short|brief|quick)\W+)*(?:summari[sz]e|summary|sum\ up|tl\W?dr|overview|recap)\b
    | ^\W*what(?:'s|\ is)\ (?=.{1,200}\ about\W*$)
    | ^\W*(?:fasse?\b(?=.*\bzusammen\b)|résume[rz]?\b|resum(?:e|ir|a)\b(?=\ est[ea]\b)|riassumi\b
        |перескажи|резюмируй|总结)""",
    re.IGNORECASE | re.VERBOSE,
)
_DOCUMENT = word_set(
    """document doc file paper report article text manual book essay page pdf note notes letter story transcript
    dokument datei texte fichier documento archivo документ файл текст статью 文"""
)
_MANNER = word_set(
    """please briefly brief short whole entire full main key points bullet sentence sentences paragraph words one two
    three few everything uploaded attached dieses diesen zusammen bitte ce este esta questo этот эту 这 个 份 档 件"""
)
_SUMMARY_CHARACTERS = 400


class SummaryRequest(NamedTuple):
    # What follows the asking, which may name a document.
    rest: str
    # It speaks of a document, or of nothing at all. Otherwise it may only be of a subject, as any question is.
    is_of_document: bool
    # The words of `rest` that may tell which document.
    subject: str


def courtesy_reply(message: str) -> str:
    """Empty unless the message is only a greeting, thanks or a farewell."""
    words = " ".join(words_of(message.casefold())) if len(message) <= _COURTESY_CHARACTERS else ""
    return next((reply for reply, pattern in _COURTESY_PATTERNS.items() if pattern.fullmatch(words)), "")


def summary_request(message: str) -> SummaryRequest | None:
    asking = _SUMMARY.match(message) if len(message) <= _SUMMARY_CHARACTERS else None
    if not asking:
        return None
    rest = message[asking.end() :]
    words = [word for word in words_of(rest.casefold()) if word not in ENGLISH | _MANNER and not word.isdigit()]
    subject = [word for word in words if word not in _DOCUMENT]
    return SummaryRequest(rest, not subject or words[-1] in _DOCUMENT or words[0] in _DOCUMENT, " ".join(subject))
