import struct

import numpy as np
import pytest
from PIL import Image

from roboc_keras.data.images import Encoded, convert, decode, natural_shape
from tests.data.support import encoded, noise, png_claiming


def decoded(content, shape):
    return decode(Encoded("photo.png", content), shape)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *(("RGB", kind) for kind in ("PNG", "JPEG", "BMP", "WEBP", "TIFF", "PPM")),
        *(("RGBA", "PNG"), ("P", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("CMYK", "TIFF")),
    ],
)
def test_every_colour_mode_gives_the_same_colour(mode, kind, channels):
    image = Image.new("RGB", (9, 7), (204, 102, 51)).convert(mode)
    expected = [204, 102, 51] if channels == 3 else [0.299 * 204 + 0.587 * 102 + 0.114 * 51]
    pixels = decoded(encoded(image, kind), (4, 5, channels))
    assert (pixels.shape, pixels.dtype) == ((4, 5, channels), np.uint8)
    assert np.abs(pixels - np.array(expected)).max() <= 3


@pytest.mark.parametrize(("mode", "level"), [("1", 255), ("L", 90), ("LA", 90)])
def test_grey_is_repeated_over_three_channels(mode, level):
    image = Image.new("L", (3, 3), level).convert(mode)
    assert (decoded(encoded(image), (3, 3, 3)) == level).all()


def test_transparent_pixels_are_laid_on_white():
    rgba = noise(8, 8, 4)
    alpha = rgba[..., 3:] / 255
    np.testing.assert_allclose(
        decoded(encoded(rgba), (8, 8, 3)), rgba[..., :3] * alpha + 255 * (1 - alpha), atol=0.51
    )
    assert (decoded(encoded(Image.new("P", (2, 2)), transparency=0), (2, 2, 1)) == 255).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_a_16_bit_ramp_covers_the_whole_range(kind):
    ramp = (np.arange(256, dtype=np.uint16) * 257).reshape(16, 16)
    np.testing.assert_array_equal(decoded(encoded(ramp, kind), (16, 16, 1)).ravel(), np.arange(256))


def test_float_files_must_lie_in_the_unit_range():
    assert (decoded(encoded(np.full((2, 2), 0.2, np.float32), "TIFF"), (2, 2, 1)) == 51).all()
    with pytest.raises(ValueError, match=r"photo\.png.*outside 0 to 1"):
        decoded(encoded(np.full((2, 2), 7, np.float32), "TIFF"), (2, 2, 1))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_tagged_photo_loads_upright(kind):
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    content = encoded(np.rot90(upright), kind, orientation=6, lossless=True)
    assert natural_shape(Encoded("photo", content)) == (32, 16, 3)
    assert np.abs(decoded(content, (32, 16, 3)) - upright.astype(int)).max() <= 3


def test_an_odd_exif_tag_does_not_stop_a_photo_from_turning():
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    stored = np.uint8([[0, 255]]).repeat(8, axis=0).repeat(8, axis=1)
    assert decoded(encoded(stored, "JPEG", exif=exif), (16, 8, 1))[[0, -1], 0, 0].tolist() == [0, 255]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(ValueError, match=r"photo\.png.*limit of 80,000,000 pixels"):
        decoded(png_claiming(side), (4, 4, 1))


@pytest.mark.parametrize(
    "content", [b"", b"<html>", encoded(noise(40, 40, 3))[:900], b"%!PS-Adobe-3.0"], ids=len
)
def test_a_corrupt_file_is_named(content):
    with pytest.raises(ValueError, match=r"Cannot use photo\.png"):
        decoded(content, (4, 4, 3))


@pytest.mark.parametrize("want", [1, 3])
@pytest.mark.parametrize("have", [1, 2, 3, 4])
def test_float_arrays_are_converted_like_bytes(have, want):
    pixels = noise(12, 10, have)
    from_floats = convert(pixels.astype(np.float32) / 255, (5, 7, want))
    assert from_floats.dtype == np.float32
    np.testing.assert_allclose(from_floats * 255, convert(pixels, (5, 7, want)), atol=1.5)


def test_many_channels_can_be_resized_but_not_converted():
    assert convert(noise(6, 6, 13), (3, 3, 13)).shape == (3, 3, 13)
    with pytest.raises(ValueError, match="13 channels cannot be converted to 3"):
        convert(noise(6, 6, 13), (3, 3, 3))
