"""Rich Text Format.

anydoc reports bold and italics, which we don't keep, and not raised, lowered or hidden text, which we need. So the
file's own bold and italics are removed, and those two then stand for the other three.
"""

import re

import anydoc

from msa_server.files.documents import office
from msa_server.files.documents.symbols import in_font
from msa_server.files.documents.text import Text, lowered, raised
from msa_server.files.opening import File

_NOTHING = rb"\lang1024 "
_PLAIN = rb"\b0\i0 "
_STAND_INS = {b"super": rb"\b\i0 ", b"up": rb"\b\i0 ", b"sub": rb"\i\b0 ", b"dn": rb"\i\b0 ", b"v": rb"\b\i "}
# An escaped backslash is matched so that the letters after it aren't.
_CONTROL = re.compile(rb"\\\\|\\(b|i|super|sub|nosupersub|up|dn|v|header[lrf]?|footer[lrf]?)(-?\d+)?(?![a-z\d]) ?")
_SYMBOL_FONT = re.compile(rb"\{\\f(\d+)\\[^;]{0,200}?\b(Symbol|Wingdings(?: [23])?|Webdings)(?:\{[^;]{0,100})?;")
# A change of font, other settings, and then the text that they apply to.
_RUN = re.compile(rb"\\f(\d+)(?:\s*\\(?!f\d|plain|par|u-?\d)[a-z]+-?\d*)*+\s*((?:[^\\{};]|\\'\w\w)++)(?=[\\{}])")


def read(file: File) -> Text:
    def restyle(text: str, style: anydoc.Style) -> str:
        if style.bold and style.italic:
            file.notes.leave_out("pieces of hidden text", bool(text.strip()))
            return ""
        return raised(text) if style.bold else lowered(text) if style.italic else text

    content = file.data.read()
    file.notes.leave_out("comments", content.count(rb"\*\annotation"))
    return Text(office.convert(_CONTROL.sub(_stand_in, _with_symbols_spelled(content)), "rtf", file, restyle))


def _with_symbols_spelled(content: bytes) -> bytes:
    fonts = dict(_SYMBOL_FONT.findall(content))

    def spelled(run: re.Match[bytes]) -> bytes:
        # A font's own entry in the table names it, and isn't text.
        if run[1] not in fonts or fonts[run[1]] in run[2]:
            return run[0]
        codes = re.sub(rb"\\'(\w\w)|[\r\n]", lambda escape: bytes.fromhex((escape[1] or b"").decode()), run[2])
        text = in_font(codes.decode("latin-1"), fonts[run[1]].decode())
        escaped = "".join(rf"\u{ord(character)}?" for character in text)
        return run[0].removesuffix(run[2]) + rf"{{\uc1{escaped}}}".encode()

    return _RUN.sub(spelled, content) if fonts else content


def _stand_in(control: re.Match[bytes]) -> bytes:
    """A page's header or footer loses its control word, and so is read once, as body text."""
    word, parameter = control.groups()
    if word is None:
        return control[0]
    if word == b"nosupersub" or (word in _STAND_INS and parameter == b"0"):
        return _PLAIN
    return _STAND_INS.get(word, _NOTHING)
