"""Reads the images that callers send, within limits."""

import contextlib
import io
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from msa_core.errors import InvalidArgument, describe

MOST_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# The EXIF orientations of a picture that is stored on its side.
_TURNED = range(5, 9)


def size_of(data: bytes) -> tuple[int, int]:
    """Width and height, upright."""
    with _opened(data) as image:
        return image.size[::-1] if _orientation(image) in _TURNED else image.size


def decoded(data: bytes) -> Image.Image:
    """Upright, and of an animation the first frame."""
    with _opened(data) as image:
        return ImageOps.exif_transpose(image) if _orientation(image) else image.copy()


def _orientation(image: Image.Image) -> int | None:
    """From the header alone. PNG's own `getexif` would decode the pixels."""
    return Image.Image.getexif(image).get(ExifTags.Base.Orientation)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InvalidArgument(f"an image has more than {MOST_PIXELS:,} pixels, which is the limit") from None
    except UnidentifiedImageError:
        raise InvalidArgument("an image isn't PNG, JPEG, WebP or GIF") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InvalidArgument(f"an image is damaged: {describe(error)}") from None
