"""E-mail: one message, or a mailbox of many. An attachment's text follows the message's."""

import email
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from email import policy
from email.message import EmailMessage
from pathlib import PurePosixPath
from typing import cast

from msa_core.errors import MsaError, quoted
from msa_server.files import kinds
from msa_server.files.documents.text import Text, heading
from msa_server.files.opening import File, kind_of
from msa_server.files.reading import is_encoding

# A mailbox may have thousands of parts that can't be read. The rest are only counted.
_MOST_REMARKS = 3
_HEADERS = ("From", "To", "Cc", "Date", "Subject")
_TRANSFER_ENCODING = "Content-Transfer-Encoding"
_BODIES = {"text/plain": ".txt", "text/html": ".html"}
# Mail programs give these names to text that has more characters than the names allow.
_SUPERSETS = {"us-ascii": None, "iso-8859-1": "cp1252", "gb2312": "gb18030", "shift_jis": "cp932"}
# The line before each of a mailbox's messages ends with a date.
_SEPARATOR = re.compile(rb"From \S.*\d\d:\d\d.*\d{4}.*\s*")
_QUOTED_SEPARATOR = re.compile(rb">+From ")


def read_message(file: File, read_embedded: Callable[[File], str]) -> Text:
    lines = file.data.read().removeprefix(b"\xef\xbb\xbf").lstrip().splitlines()
    message = email.message_from_bytes(b"\n".join(lines), policy=policy.default)
    return _Reader(read_embedded).message(message, file)


def read_mailbox(file: File, read_embedded: Callable[[File], str]) -> Iterator[Text]:
    reader = _Reader(read_embedded)
    for index, content in enumerate(_messages(file)):
        message = email.message_from_bytes(content, policy=policy.default)
        yield replace(reader.message(message, file), index=index)


def _messages(file: File) -> Iterator[bytes]:
    """The standard library's reader wants a path, and takes any line that begins with "From " for a separator."""
    lines: list[bytes] = []
    for line in file.data:
        if _SEPARATOR.fullmatch(line[:1000]):
            if any(map(bytes.strip, lines)):
                yield b"".join(lines)
            lines = []
        else:
            lines.append(line[1:] if _QUOTED_SEPARATOR.match(line) else line)
    if any(map(bytes.strip, lines)):
        yield b"".join(lines)


class _Reader:
    def __init__(self, read_embedded: Callable[[File], str]) -> None:
        self._read_embedded = read_embedded

    def message(self, message: EmailMessage, file: File) -> Text:
        fields = {name: _header(message, name) for name in _HEADERS}
        head = "\n".join(f"{name}: {value}" for name, value in fields.items() if value)
        return Text("\n\n".join(filter(None, [head, *self._parts(message, file)])), fields["Subject"])

    def _parts(self, part: EmailMessage, file: File) -> Iterator[str]:
        children = cast(list[EmailMessage], part.get_payload()) if part.is_multipart() else []
        if part.get_content_type() == "multipart/alternative":
            # The last that can be shown is the richest.
            shown = [each for each in children if each.is_multipart() or each.get_content_type() in _BODIES]
            children = shown[-1:]
        try:
            if part.get_content_maintype() == "message":
                for each in children:
                    yield self.message(each, file.embedded("a forwarded message", ".eml", b"")).text
            elif part.is_multipart():
                for each in children:
                    yield from self._parts(each, file)
            else:
                yield self._content(part, file)
        except MsaError as error:
            file.notes.leave_out("parts that couldn't be read")
            if len(file.notes.remarks) < _MOST_REMARKS:
                file.notes.remark(str(error))

    def _content(self, part: EmailMessage, file: File) -> str:
        name = part.get_filename() or ""
        kind = kind_of(PurePosixPath(name)) or _BODIES.get(part.get_content_type(), "")
        is_picture = part.get_content_maintype() == "image"
        if is_picture and not part.is_attachment():
            file.notes.leave_out("pictures")
            return ""
        if kind not in kinds.KINDS:
            file.notes.leave_out("attachments of other kinds")
            return ""
        charset = part.get_content_charset("us-ascii")
        encoding = _SUPERSETS.get(charset, charset if is_encoding(charset) else None)
        # With a space after it, the standard library wouldn't know the encoding's name.
        if transfer := part.get(_TRANSFER_ENCODING):
            part.replace_header(_TRANSFER_ENCODING, transfer.strip())
        content = cast(bytes, part.get_payload(decode=True))
        label = f"the attachment {quoted(name)}" if name else "a message's text"
        text = self._read_embedded(file.embedded(label, kind, content, encoding))
        return f"{heading(1, f'Attachment: {name}')}\n\n{text}" if name and text else text


def _header(message: EmailMessage, name: str) -> str:
    """A malformed one is given as it was written."""
    try:
        value = str(message.get(name, ""))
    except (ValueError, IndexError, AttributeError):
        value = next(raw for key, raw in message.raw_items() if key.lower() == name.lower())
    return " ".join(value.encode(errors="replace").decode().split())
