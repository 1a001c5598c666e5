"""Text, Markdown and source code, which are stored as they are."""

import re

from msa_core.errors import InvalidArgument
from msa_server import limits
from msa_server.files.decoding import read_text
from msa_server.files.documents.text import Text
from msa_server.files.opening import File

_EMBEDDED_PICTURE = re.compile(
    r"data:[\w.+-]+/[\w.+-]+(?:;[\w=.-]+)*?;base64,[A-Za-z0-9+/=%]+(?:\n[A-Za-z0-9+/=]{16,})*"
)
# A larger file can't fit a document, even in UTF-32 or once its pictures are gone.
_MOST_BYTES = 8 * limits.DOCUMENT_BYTES


def read_plain(file: File, markdown: bool) -> Text:
    if file.size() > _MOST_BYTES:
        raise InvalidArgument(f"{file.name} has {file.size()} bytes; a document's limit is {limits.DOCUMENT_BYTES}")
    text = read_text(file)
    if text.count("\0") > len(text) / 50:
        raise InvalidArgument(f"{file.name} isn't text")
    text, pictures = _EMBEDDED_PICTURE.subn("", text)
    file.notes.leave_out("embedded pictures", pictures)
    return Text(text, markdown=markdown)
