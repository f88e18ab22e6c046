"""A 64-bit key for each image, which depends on its content alone: not on its name, place or loaded size.

The held-back tenth and the sketch in every stored model rest on these keys, so they must never change.
"""

import numpy as np
from xxhash import xxh3_64_intdigest

from roboc_keras.data.depth import ROUNDING

_JPEG_METADATA = frozenset({*range(0xE0, 0xF0), 0xFE})


def pixel_keys(images: np.ndarray) -> np.ndarray:
    """The keys of `(N, H, W, C)` values as stored. Bytes and floats agree, as do grey and grey in RGB."""
    if images.dtype != np.uint8:
        return np.fromiter(map(pixel_key, images), np.uint64, len(images))
    # Most keys are the plain hash of the bytes. Only an image whose middle row looks grey needs more care.
    keys = np.fromiter((xxh3_64_intdigest(image.tobytes()) for image in images), np.uint64, len(images))
    if images.shape[3] == 3:
        middle = images[:, images.shape[1] // 2]
        for row in np.flatnonzero((middle[..., 0] == middle[..., 1]).all(axis=1)):
            keys[row] = pixel_key(images[row])
    return keys


def pixel_key(values: np.ndarray) -> int:
    if values.dtype != np.uint8:
        levels = values.astype(np.float32)
        highest = levels.max()
        if values.dtype.kind in "fb" and highest <= 1 + ROUNDING:
            levels *= 255
        with np.errstate(invalid="ignore"):  # Values out of range are refused when the pixels are read.
            values = np.rint(levels).astype("u1" if highest <= 255 * (1 + ROUNDING) else "<u4")
    if values.shape[2] == 3:
        red = values[..., 0].tobytes()
        if red == values[..., 1].tobytes() and red == values[..., 2].tobytes():
            return xxh3_64_intdigest(red)
    return xxh3_64_intdigest(values.tobytes())


def file_key(content: bytes) -> int:
    """The key of a lossy file, whose pixels vary with the decoder. Tagging a JPEG does not change it."""
    start = 0
    if content.startswith(b"\xff\xd8"):
        start = 2
        while len(segment := content[start : start + 4]) == 4 and segment[1] in _JPEG_METADATA:
            start += 2 + int.from_bytes(segment[2:], "big")
    return xxh3_64_intdigest(memoryview(content)[start:])
