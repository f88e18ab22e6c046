"""From an image file to pixels of a given shape. `serving.decoding` follows the same rules in a graph."""

import io
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps

from roboc_keras.data import depth
from roboc_keras.data.keys import file_key, pixel_key

pillow_heif.register_heif_opener()

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 2**30
SUFFIXES = frozenset(
    {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif"),
        *(".tif", ".tiff", ".ppm", ".pgm", ".avif", ".heic", ".heif"),
    }
)
_LOSSLESS = ("PNG", "BMP", "GIF", "TIFF", "PPM")
# Named, because Pillow would otherwise try every format it knows, and hand some to other programs.
_FORMATS = ("JPEG", *_LOSSLESS, "WEBP", "AVIF", "HEIF")
_GREY_MODES = frozenset({"1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F"})
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")

Shape = tuple[int, int, int]


@dataclass(slots=True)
class Encoded:
    """An image file: the one at the path `name`, unless its `content` or its `member` of a zip is given.

    `decode` sets `key`, so that a file need not be decoded again for it.
    """

    name: str
    content: bytes | None = None
    member: tuple[zipfile.ZipFile, zipfile.ZipInfo] | None = None
    key: int | None = None

    def size(self) -> int:
        if self.content is not None:
            return len(self.content)
        return self.member[1].file_size if self.member else os.stat(self.name).st_size  # noqa: PTH116

    def read(self) -> bytes:
        if self.content is not None:
            return self.content
        if self.size() > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes per file")
        # A Path for each of a million thumbnails would take as long as reading them.
        with self.member[0].open(self.member[1]) if self.member else open(self.name, "rb", 0) as file:  # noqa: PTH123
            return file.read(self.member[1].file_size if self.member else -1)


def decode(encoded: Encoded, shape: Shape, white: float | None = None) -> np.ndarray:
    """uint8 pixels of `shape`: upright, on white where transparent, and stretched to fit.

    `white` is the stored value that becomes 255. Above 255, it applies only to files of over 8 bits.
    """
    with _opened(encoded, whole=True) as (image, content):
        # libjpeg shrinks by 2, 4 or 8 for less than the cost of decoding in full.
        image.draft(None, (draft_side(shape),) * 2)
        is_lossless = image.format in _LOSSLESS
        image, deep = _stored(image, content)
        needs_scaling = deep is not None or (white is not None and white < 255)
        if not (is_lossless or needs_scaling):
            encoded.key = file_key(content)
            return _fitted(image, shape)
        values = _values(image) if deep is None else deep
        encoded.key = pixel_key(values) if is_lossless else file_key(content)
        if needs_scaling:
            return _fitted(_eight_bit(image, values, white), shape)
        return values if values.shape == shape else _fitted(image, shape)


def key(encoded: Encoded) -> int:
    """The key of the image, or 0 for a damaged file, which is refused once its pixels are needed."""
    try:
        if (content := encoded.read()).startswith(b"\xff\xd8"):
            return file_key(content)
        with _opened(Encoded(encoded.name, content), whole=True) as (image, _):
            if image.format not in _LOSSLESS:
                return file_key(content)
            image, deep = _stored(image, content)
            return pixel_key(_values(image) if deep is None else deep)
    except ValueError, OSError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error:
        return 0


def peak(encoded: Encoded) -> tuple[bool, depth.Peak]:
    """Whether the file has more than 8 bits, and its highest value."""
    with _opened(encoded, whole=True) as (image, content):
        image, deep = _stored(image, content)
        values = np.asarray(image) if deep is None else deep
        highest = float(values.max(where=np.isfinite(values), initial=0))
        return deep is not None, depth.Peak(highest, image.mode == "F")


def has_over_8_bits(encoded: Encoded) -> bool:
    with _opened(encoded) as (image, _):
        return _has_over_8_bits(image)


def draft_side(shape: Shape) -> int:
    """A JPEG is decoded at the smallest scale that leaves both sides at least this long."""
    return 2 * max(shape[:2])


def natural_shape(encoded: Encoded) -> Shape:
    """The upright height and width of a file, and 1 if it is stored as grey, else 3."""
    with _opened(encoded) as (image, _):
        width, height = image.size
        # Pillow reports a TIFF's size upright already.
        if image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8):
            width, height = height, width
        return height, width, 1 if image.mode in _GREY_MODES else 3


def is_grey(encoded: Encoded) -> bool:
    with _opened(encoded) as (image, _):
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
def _opened(encoded: Encoded, whole: bool = False) -> Iterator[tuple[Image.Image, bytes]]:
    """The image, with its bytes if it is to be read `whole`. Otherwise only its header is read."""
    try:
        in_place = not whole and encoded.content is None and encoded.member is None
        content = b"" if in_place else encoded.read()
        with Image.open(encoded.name if in_place else io.BytesIO(content), formats=_FORMATS) as image:
            check_pixels(image.height, image.width, "it")
            yield image, content
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        reason = str(error).rstrip(".")
        if isinstance(error, Image.UnidentifiedImageError):
            reason = "it is damaged, or not an image"
        elif isinstance(error, Image.DecompressionBombError):
            reason = f"it is over the limit of {MAX_PIXELS:,} pixels per image"
        remedy = "" if ". " in reason else " Replace or remove it."
        raise ValueError(f"Cannot use {encoded.name}: {reason}.{remedy}") from error


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation. Pillow would also read one from XMP, which browsers and serving ignore."""
    image.info.pop("xmp", None)
    image.info.pop("XML:com.adobe.xmp", None)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    image.info.pop("exif", None)  # Pillow would rewrite it when rotating, and fail on odd tags.
    return orientation


def _upright(image: Image.Image) -> Image.Image:
    if _orientation(image) != 1:
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _has_over_8_bits(image: Image.Image) -> bool:
    if image.format in ("PNG", "TIFF") and image.mode.startswith("RGB"):
        return any(_DEEP_COLOUR.search(str(tile.args)) for tile in getattr(image, "tile", ()))
    return image.mode.startswith(("I", "F"))


def _stored(image: Image.Image, content: bytes) -> tuple[Image.Image, np.ndarray | None]:
    """The upright image as grey or RGB, and its `(H, W, C)` values if it has more than 8 bits."""
    if not _has_over_8_bits(image):
        return _opaque(_upright(image)), None
    if not image.mode.startswith("RGB"):
        return image, _values(_upright(image))
    high, low = (np.asarray(_upright(each))[..., :3] for each in (image, _low_bytes(content)))
    return image, high.astype(np.uint16) << 8 | low


def _values(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def _low_bytes(content: bytes) -> Image.Image:
    """The low bytes of 16-bit colour. Pillow reads only the high ones, so it is told the other byte order."""

    def swapped(mode: str) -> str:
        is_big = mode[-1] == "B" or (mode[-1] == "N" and sys.byteorder == "big")
        return mode[:-1] + ("L" if is_big else "B")

    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    for index, tile in enumerate(image.tile):
        args: Any = tile.args
        image.tile[index] = tile._replace(
            args=swapped(args) if isinstance(args, str) else (swapped(args[0]), *args[1:])
        )
    return image


def _eight_bit(image: Image.Image, values: np.ndarray, white: float | None) -> Image.Image:
    """`values` as an 8-bit image in which `white` is 255. Pillow's own conversion would clip, not scale."""
    if image.mode == "F" and white in (None, 65535) and (white is None or values.max() <= 1):
        white = 1
    elif white is None:  # A stray 16-bit file among 8-bit ones.
        white = 65535
        if 0 < values.max() < 2**14:
            raise ValueError(f"it is a 16-bit file whose values reach only {values.max()}. {depth.REMEDY}")
    values = depth.within(values, white)
    # The high byte is also what TensorFlow keeps of a 16-bit PNG.
    levels = (values // 256 if white == 65535 else np.rint(values * (255 / white))).astype(np.uint8)
    if "transparency" in image.info:
        levels[(values == image.info["transparency"]).all(axis=2)] = 255
    result = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    return result


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _fitted(image: Image.Image, shape: Shape) -> np.ndarray:
    image = _resized(_opaque(image), shape)
    mode = "L" if shape[2] == 1 else "RGB"
    content = (image if image.mode == mode else image.convert(mode)).tobytes()
    return np.frombuffer(content, np.uint8).reshape(shape)


def _resized(image: Image.Image, shape: Shape) -> Image.Image:
    size = shape[1], shape[0]
    return image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)
