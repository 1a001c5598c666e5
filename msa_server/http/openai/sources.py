"""Sources as Markdown after a reply's text, for clients that show nothing else."""

import re
from collections.abc import Sequence

from msa_server.client.results import Citation

_HEADING = "\n\nSources:"
_LISTED = re.compile(rf"{_HEADING}(?:\n- `[^`\n]*`[^`\n]*)+\s*\Z")


def file_of(citation: Citation) -> tuple[str, str]:
    """The id and the name of a vector store's file, or else the document's id for both."""
    metadata = citation.metadata
    return str(metadata.get("file_id", citation.id)), str(metadata.get("filename", citation.id))


def listed(citations: Sequence[Citation]) -> str:
    lines = dict.fromkeys(map(_line, citations))
    return "\n".join([_HEADING, *lines]) if lines else ""


def without_sources(text: str) -> str:
    """A model that saw the list in an earlier reply would write one of its own."""
    start = text.rfind(_HEADING)
    return text[:start] if start >= 0 and _LISTED.match(text, start) else text


def _line(citation: Citation) -> str:
    """The name is code, so that nothing in it is taken for a link or for markup."""
    name = " ".join(file_of(citation)[1].replace("`", "'").split())
    place = f", page {citation.page}" if citation.page else f", slide {citation.slide}" if citation.slide else ""
    return f"- `{name}`{place}"
