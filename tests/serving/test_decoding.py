"""The graph's decoder against the Pillow path that training uses."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from roboc_keras.data import load
from roboc_keras.data.images import Encoded, decode
from roboc_keras.serving.decoding import decode_batch
from tests.data.support import encoded, noise, png_claiming

COLOUR, GREY = (12, 10, 3), (12, 10, 1)


@functools.cache
def decoder(shape):
    return tf.function(
        lambda files: decode_batch(files, shape), [tf.TensorSpec((None,), tf.string)], autograph=False
    )


def difference(content, shape=COLOUR):
    """The largest difference between the two paths, in levels of 255."""
    served = np.rint(decoder(shape)([content]).numpy()[0] * 255)
    return np.abs(served - decode(Encoded("file", content), shape)).max()


def photo(height, width, channels=3):
    """Coarse blocks, which survive shrinking where plain noise would turn grey."""
    return Image.fromarray(noise(6, 6, channels)).resize((width, height), Image.Resampling.NEAREST)


def sixteen_bit(colour_type, channels):
    rows = np.pad(noise(10, 10 * channels * 2), ((0, 0), (1, 0)))  # Each row starts with its filter, 0.
    return png_claiming(10, 16, colour_type, rows.tobytes())


@pytest.mark.parametrize("shape", [COLOUR, GREY])
@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *((mode, "PNG", {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
        *((mode, "PNG", {"transparency": 3}) for mode in ("L", "P")),
        *((mode, "JPEG", {}) for mode in ("L", "RGB")),
        ("RGB", "JPEG", {"progressive": True}),
    ],
)
def test_files_of_the_right_size_match_exactly(mode, kind, options, shape):
    image = Image.fromarray(noise(12, 10, 4))
    image = (image if mode.endswith("A") else image.convert("RGB")).convert(mode)
    assert difference(encoded(image, kind, **options), shape) == 0


@pytest.mark.parametrize("options", [{}, {"transparency": 1}])
@pytest.mark.parametrize("colours", [2, 4, 16])
def test_palettes_of_few_bits_match(colours, options):
    assert difference(encoded(photo(12, 10).quantize(colours), **options)) == 0


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_grey_of_few_bits_matches(depth):
    rows = np.pad(noise(8, depth), ((0, 0), (1, 0)))
    assert difference(png_claiming(8, depth, 0, rows.tobytes())) <= 1


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_16_bit_files_match(colour_type, channels):
    assert difference(sixteen_bit(colour_type, channels)) <= 1


def test_cmyk_matches():
    assert difference(encoded(Image.frombytes("CMYK", (10, 12), noise(480).tobytes()), "JPEG")) <= 1


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("size", [(1, 1), (5, 7), (12, 31), (47, 48), (48, 55), (101, 97), (333, 195)])
def test_resized_files_match_to_one_level(size, kind):
    content = encoded(photo(*size), kind)
    assert max(difference(content, COLOUR), difference(content, GREY)) <= 1


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("orientation", [*range(1, 10)])
def test_every_exif_orientation_matches(orientation, kind):
    assert difference(encoded(photo(30, 20), kind, orientation)) <= 1


def test_real_images_match_to_two_levels_where_both_passes_round_apart():
    images = load("fashion_mnist_sample", splits=["test"]).test.images[:40, ..., 0]
    assert max(difference(encoded(image)) for image in images) <= 2


def test_little_endian_exif_is_read_past_other_tags():
    exif = Image.Exif()
    exif.endian = "<"
    exif.update({0x010F: "Camera maker", 0x0112: 8, 0x0131: "Software"})
    assert exif.tobytes().startswith(b"Exif\0\0II")
    assert difference(encoded(photo(30, 20), "JPEG", exif=exif)) <= 1


def test_neither_path_heeds_an_orientation_in_xmp():
    assert difference(encoded(photo(30, 20), "JPEG", xmp=b'<x tiff:Orientation="6"/>')) <= 1


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("block", [b"", b"II*\0", b"MM\0*\xff\xff\xff\xff", b"II*\0\x08\0\0\0\xff\xff"])
def test_damaged_exif_leaves_the_image_as_it_is(block):
    plain, tagged = (encoded(photo(12, 10), "JPEG", exif=exif) for exif in (b"", b"Exif\0\0" + block))
    np.testing.assert_array_equal(*decoder(COLOUR)([plain, tagged]))


def test_an_empty_batch_is_answered():
    assert decoder(COLOUR)(tf.constant([], tf.string)).shape == (0, *COLOUR)


def jpeg_claiming(side):
    content = encoded(noise(8, 8), "JPEG")
    start = content.index(b"\xff\xc0") + 5
    return content[:start] + side.to_bytes(2, "big") * 2 + content[start + 4 :]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "PNG or JPEG"),
        (encoded(noise(4, 4), "BMP"), "PNG or JPEG"),
        (png_claiming(9_000), "limit of 80,000,000"),
        (jpeg_claiming(9_000), "limit of 80,000,000"),
        (encoded(noise(40, 40, 3))[:900], "PNG"),
        (encoded(noise(40, 40, 3), "JPEG")[:900], "JPEG"),
    ],
    ids=["empty", "bmp", "huge png", "huge jpeg", "cut png", "cut jpeg"],
)
def test_other_damaged_and_huge_files_are_refused(content, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        decoder(COLOUR)([content])


def test_a_model_of_zeros_and_ones_takes_black_and_white_files_of_either_kind():
    mask = noise(12, 10) // 128
    serve = tf.function(lambda files: decode_batch(files, GREY, 1.0), autograph=False)
    np.testing.assert_array_equal(
        serve(tf.constant([encoded(mask), encoded(255 * mask)]))[..., 0], [mask] * 2
    )


@pytest.mark.parametrize(("white", "dtype"), [(4095, np.uint16), (100, np.uint8), (4095, np.uint8)])
def test_files_are_stretched_to_the_white_of_the_training_data(white, dtype):
    top = min(white, np.iinfo(dtype).max)
    content = encoded(np.random.default_rng(0).integers(0, top + 1, (12, 10), dtype))
    serve = tf.function(lambda files: decode_batch(files, GREY, white), autograph=False)
    served = np.rint(serve(tf.constant([content])).numpy()[0] * 255)
    np.testing.assert_array_equal(served, decode(Encoded("file", content), GREY, white))
    assert served.max() > 240
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"above {white}"):
        serve(tf.constant([encoded(np.full((12, 10), 5000, np.uint16))]))
