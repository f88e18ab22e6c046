import gzip
import io
import struct
import zlib

import numpy as np
from PIL import Image


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encoded(image, kind="PNG", orientation=None, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else encoded(content))
    return path


def class_folders(root, levels, count=2, size=(4, 4)):
    """A folder for each name in `levels`, of flat grey images at that level."""
    for name, level in levels.items():
        for index in range(count):
            write(root / name / f"{index}.png", np.full(size, level, np.uint8))
    return root


def idx_files(folder, count=12, rename=lambda stem: f"{stem}.gz", pack=gzip.compress):
    images, labels = noise(count, 28, 28), (np.arange(count) % 10).astype(np.uint8)
    for prefix in ("train", "t10k"):
        for kind, array in (("images", images), ("labels", labels)):
            content = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes() + array.tobytes()
            write(folder / rename(f"{prefix}-{kind}-idx{array.ndim}-ubyte"), pack(content))
    return images[..., None], labels


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png_claiming(side, depth=8, colour_type=0, rows=b""):
    """A square PNG written by hand, so that its header may claim any size and depth."""
    header = struct.pack(">IIBBBBB", side, side, depth, colour_type, 0, 0, 0)
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)
