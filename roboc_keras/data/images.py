"""From an image file to pixels of a given shape. `serving.decoding` follows the same rules in a graph."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 80_000_000
SUFFIXES = frozenset(
    {
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".bmp",
        ".webp",
        ".gif",
        ".tif",
        ".tiff",
        ".ppm",
        ".pgm",
        ".avif",
    }
)
# Named, because Pillow would otherwise try every format it knows, and hand some to other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM", "AVIF")
_GREY_MODES = frozenset({"1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F"})

Shape = tuple[int, int, int]


class Encoded(NamedTuple):
    """An image file: the one at the path `name`, unless its `content` is given."""

    name: str
    content: bytes | None = None


def decode(encoded: Encoded, shape: Shape) -> np.ndarray:
    """uint8 pixels of `shape`: upright, on white where transparent, and stretched to fit."""
    with _opened(encoded) as image:
        # libjpeg shrinks by 2, 4 or 8 for less than the cost of decoding in full.
        image.draft(None, (draft_side(shape),) * 2)
        if _orientation(image) != 1:
            ImageOps.exif_transpose(image, in_place=True)
        return _fitted(_eight_bit(image), shape)


def draft_side(shape: Shape) -> int:
    """A JPEG is decoded at the smallest scale that leaves both sides at least this long."""
    return 2 * max(shape[:2])


def natural_shape(encoded: Encoded) -> Shape:
    """The upright height and width of a file, and 1 if it is stored as grey, else 3."""
    with _opened(encoded) as image:
        width, height = image.size
        # Pillow reports a TIFF's size upright already.
        if image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8):
            width, height = height, width
        return height, width, 1 if image.mode in _GREY_MODES else 3


def is_grey(encoded: Encoded) -> bool:
    """Reads the header alone."""
    with _opened(encoded) as image:
        return image.mode in _GREY_MODES


def convert(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """One `(H, W, C)` array, uint8 or float32 in [0, 1], brought to `shape` by the rules for files."""
    have, want = pixels.shape[2], shape[2]
    if have != want and not (have <= 4 and want in (1, 3)):
        raise ValueError(f"Images with {have} channels cannot be converted to {want}.")
    if pixels.dtype == np.uint8 and want in (1, 3):
        return _fitted(Image.fromarray(pixels[..., 0] if have == 1 else pixels), shape)
    # Pillow has no mode for float colour or for many channels, so these go one plane at a time.
    if have != want and have in (2, 4):
        pixels = 1 - (1 - pixels[..., :-1]) * pixels[..., -1:]
    if pixels.shape[2] == 3 and want == 1:
        pixels = pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)
    planes = [np.asarray(_resized(Image.fromarray(plane), shape)) for plane in np.moveaxis(pixels, 2, 0)]
    result = np.broadcast_to(np.stack(planes, axis=2), shape)
    return result if result.dtype == np.uint8 else result.clip(0, 1)


def check_pixels(height: int, width: int, subject: str) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(
            f"{subject} is {height} × {width}, over the limit of {MAX_PIXELS:,} pixels per image."
        )


@contextmanager
def _opened(encoded: Encoded) -> Iterator[Image.Image]:
    source = encoded.name if encoded.content is None else io.BytesIO(encoded.content)
    try:
        with Image.open(source, formats=_FORMATS) as image:
            check_pixels(image.height, image.width, "it")
            yield image
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        reason = str(error).rstrip(".")
        if isinstance(error, Image.UnidentifiedImageError):
            reason = "it is damaged, or not an image"
        elif isinstance(error, Image.DecompressionBombError):
            reason = f"it is over the limit of {MAX_PIXELS:,} pixels per image"
        raise ValueError(f"Cannot use {encoded.name}: {reason}. Replace or remove it.") from error


def _orientation(image: Image.Image) -> int:
    """The EXIF tag alone counts, as in browsers and in serving; Pillow would also heed XMP."""
    image.info.pop("xmp", None)
    image.info.pop("XML:com.adobe.xmp", None)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    image.info.pop("exif", None)  # Or Pillow rewrites the block on turning the image, and odd tags fail.
    return orientation


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey images to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    top = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= top:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, outside 0 to {top}")
    # The high byte is also what Pillow keeps of 16-bit colour, and TensorFlow of any 16-bit PNG.
    levels = np.rint(values * 255) if image.mode == "F" else values >> 8
    if "transparency" in image.info:
        levels[values == image.info["transparency"]] = 255
    return Image.fromarray(levels.astype(np.uint8))


def _fitted(image: Image.Image, shape: Shape) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    image = _resized(image, shape)
    mode = "L" if shape[2] == 1 else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode)).reshape(shape)


def _resized(image: Image.Image, shape: Shape) -> Image.Image:
    size = shape[1], shape[0]
    return image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)
