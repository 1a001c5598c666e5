"""A memory is a document that holds one turn of a conversation, as in "Ann: I live in Berlin"."""

import re
from typing import Any

# The key of its metadata that says whose it is. Empty is everybody's.
OWNER = "memory_of"

_SPEAKER = re.compile(r"\s*(?:\[[^]\n]{1,40}\] )?([^\W\d_][\w.'-]{0,24}(?: [\w.'-]{1,24})?): ")


def recallable_by(user: str) -> dict[str, Any]:
    """A filter that leaves out other users' memories."""
    return {"$or": [{OWNER: {"$exists": False}}, {OWNER: {"$in": ["", user]}}]}


def as_said(text: str, name: str, role: str) -> str:
    """After its speaker's name, or else the role, unless it begins with a name already."""
    speaker = name or ("" if _SPEAKER.match(text) else role)
    return f"{speaker}: {text}" if speaker else text


def speaker_and_words(text: str) -> tuple[str, str]:
    match = _SPEAKER.match(text)
    return (match[1], text[match.end() :]) if match else ("", text)
