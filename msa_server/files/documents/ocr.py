"""Reads scans and images with RapidOCR, whose models come with the `ocr` extra."""

from functools import cache
from importlib.util import find_spec
from typing import Any

from msa_core.errors import InvalidArgument, Unsupported
from msa_server.files.documents.lines import Fragment, Line
from msa_server.files.documents.page_layout import texts_of
from msa_server.files.documents.text import Text
from msa_server.files.opening import File
from msa_server.files.reading import Reading

# The longest side that is recognised. An A4 page then has about 190 dots an inch.
PIXELS = 2200
REMARK = "text was recognised in pictures, and may have errors"
# All lines are given one size, since a box's height says more of its letters than of its font.
_SIZE = 10.0
# For the models and the largest picture.
MEMORY_BYTES = 2 << 30


def why_not(reading: Reading) -> str:
    """Empty if scans can be read."""
    if not reading.ocr:
        return "OCR is turned off"
    is_installed = find_spec("rapidocr") and find_spec("onnxruntime")
    return "" if is_installed else "OCR needs the `ocr` extra, or `pip install rapidocr onnxruntime`"


def read_image(file: File) -> Text:
    if reason := why_not(file.reading):
        raise Unsupported(f"{file.name} is an image, and {reason}")
    from PIL import Image, ImageOps, ImageSequence

    file.make_room(MEMORY_BYTES)
    try:
        image = Image.open(file.data)
    except Image.DecompressionBombError as error:
        raise InvalidArgument(f"{file.name} is too large: {error}") from None
    pages = []
    for frame in ImageSequence.Iterator(image) if image.format == "TIFF" else [image]:
        upright = ImageOps.exif_transpose(frame).convert("RGBA")
        upright.thumbnail((PIXELS, PIXELS))
        pages.append(lines_in(Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)))
        file.show_progress()
    if any(pages):
        file.notes.remark(REMARK)
    texts = texts_of(pages)
    return Text.of_pages(texts) if len(texts) > 1 else Text(texts[0])


def lines_in(picture: Any) -> list[Line]:
    """`picture` is one of Pillow's."""
    found = _engine()(picture.convert("RGB"))
    pieces = [(box, text.strip()) for box, text in zip(found.boxes, found.txts, strict=True)] if found.txts else []
    if not pieces:
        return []
    heights = sorted(float(box[3][1] - box[0][1]) for box, _ in pieces)
    scale = 1.2 * _SIZE / max(heights[len(heights) // 2], 1)
    lines: list[Line] = []
    for order, (box, text) in enumerate(piece for piece in pieces if piece[1]):
        middle = float(box[:, 1].mean())
        fragment = Fragment(text, scale * float(box[:, 0].min()), scale * float(box[:, 0].max()), order)
        if lines and abs(lines[-1].baseline + scale * middle) < 0.5 * _SIZE:
            lines[-1].fragments = sorted([*lines[-1].fragments, fragment], key=lambda each: each.left)
        else:
            lines.append(Line([fragment], -scale * middle, _SIZE, height=1 - middle / picture.height))
    return lines


@cache
def _engine() -> Any:
    from rapidocr import RapidOCR

    return RapidOCR()
