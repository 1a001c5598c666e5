"""The characters that symbol fonts show. A file stores only their codes, so its "m" may be read as "μ"."""

import re

# Adobe's Symbol encoding: its letters, and then its other signs by code.
_SYMBOL = {
    **dict(zip(range(0x41, 0x5B), "ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ", strict=True)),
    **dict(zip(range(0x61, 0x7B), "αβχδεφγηιϕκλμνοπθρστυϖωξψζ", strict=True)),
    **dict(zip(b"\"$'-@\\^", "∀∃∋\u2212≅∴⊥", strict=True)),
    **dict(zip(range(0xA2, 0xBD), "\u2032≤/∞ƒ♣♦♥♠↔←↑→↓°±″≥\u00d7∝∂•÷≠≡≈…", strict=True)),
    **dict(zip(range(0xC4, 0xE0), "⊗⊕∅∩\u222a⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧\u2228⇔⇐⇑⇒⇓", strict=True)),
    0xE5: "∑",
    0xF2: "∫",
}
# Only those that carry meaning in text. The rest of these fonts is bullets and pictures.
_DINGBATS = {
    "wingdings": {
        **dict.fromkeys((0x6F, 0x70, 0x71, 0x72, 0xA8), "☐"),
        **dict(zip((0x4A, 0x4C, 0x78, 0xFB, 0xFC, 0xFD, 0xFE), "☺☹☒✗✓☒☑", strict=True)),
        **dict(zip((0xDF, 0xE0, 0xE1, 0xE2, 0xE7, 0xE8), "←→↑↓←→", strict=True)),
    },
    "wingdings 2": dict(zip((0x2A, 0x4F, 0x50, 0x51, 0x52, 0x53, 0x54, 0xA3), "☐✗✓☒☑☒☒☐", strict=True)),
    "wingdings 3": {},
    "webdings": {0x61: "✓", 0x72: "✗"},
}
# Programs store such a code either as it is, or this far up in Unicode's private area.
_PRIVATE = 0xF000
_PRIVATE_CODE = re.compile("[\uf020-\uf0ff]")
_PRIVATE_BULLET = re.compile("^([ \t]*)[\uf020-\uf0ff](?=\\s)", re.MULTILINE)


def in_font(text: str, font: str) -> str:
    """Text in any other font is returned as it is."""
    font = font.lower()
    if font.rstrip("0123456789") not in ("symbol", "symbolmt") and font not in _DINGBATS:
        return text
    codes = [ord(character) - _PRIVATE if _PRIVATE_CODE.match(character) else ord(character) for character in text]
    if font in _DINGBATS:
        return "".join(_DINGBATS[font].get(code, "•" if 0x20 < code <= 0xFF else chr(code)) for code in codes)
    return "".join(_SYMBOL.get(code, chr(code)) for code in codes)


def without_private_codes(text: str) -> str:
    """For codes whose font isn't known: one that opens a line is a bullet, and others are most often Symbol's."""
    text = _PRIVATE_BULLET.sub(r"\1•", text)
    return _PRIVATE_CODE.sub(lambda match: in_font(match[0], "symbol"), text)
