"""PNG and JPEG bytes to pixels inside a graph, by the rules of `data.images`."""

import functools

import tensorflow as tf

from roboc_keras.data.images import MAX_PIXELS, Shape, draft_side

_ORIENTATION_TAG = 0x0112
_LONGEST_EXIF = 65_536


def decode_batch(files: tf.Tensor, shape: Shape, white: float | None = None) -> tf.Tensor:
    """float32 `(batch, *shape)` in [0, 1] from a vector of encoded files.

    `white` is the stored value that was white in training, if that was not the top of the file's range.
    """
    return tf.map_fn(
        functools.partial(_decode, shape=shape, white=None if white == 65535 else white),
        files,
        fn_output_signature=tf.TensorSpec(shape),
        parallel_iterations=4,  # Bounds the memory that a batch of large photos takes.
    )


def _decode(file: tf.Tensor, shape: Shape, white: float | None) -> tf.Tensor:
    is_jpeg = tf.strings.substr(file, 0, 3) == b"\xff\xd8\xff"
    pixels = tf.cond(is_jpeg, lambda: _stretched(_jpeg(file, shape), white), lambda: _png(file, white))
    pixels = _upright(pixels, _orientation(file, marker=tf.where(is_jpeg, b"Exif\0\0", b"eXIf")))
    pixels = _resized(pixels, shape)
    if shape[2] == 1:  # Pillow's fixed-point luma; every sum is exact in float32.
        pixels = tf.floor((tf.reduce_sum(pixels * [19595, 38470, 7471], -1, keepdims=True) + 32768) / 65536)
    return tf.ensure_shape(pixels / 255, shape)


def _jpeg(file: tf.Tensor, shape: Shape) -> tf.Tensor:
    size = tf.image.extract_jpeg_shape(file)[:2]
    halvings = tf.reduce_sum(tf.cast(tf.reduce_min(size) // draft_side(shape) >= [2, 4, 8], tf.int32))
    decode = functools.partial(tf.io.decode_jpeg, _checked(file, size), 3, dct_method="INTEGER_ACCURATE")
    return tf.switch_case(halvings, [functools.partial(decode, ratio=ratio) for ratio in (1, 2, 4, 8)])


def _png(file: tf.Tensor, white: float | None) -> tf.Tensor:
    header = tf.io.decode_raw(file, tf.uint8, fixed_length=26)
    signed = tf.reduce_all(header[:16] == list(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"))
    with tf.control_dependencies([tf.debugging.Assert(signed, ["Each image must be a PNG or JPEG file."])]):
        size = tf.linalg.matvec(tf.reshape(tf.cast(header[16:24], tf.float64), (2, 4)), _digits(4))
    file = _checked(file, size)

    def decoded(channels: int) -> tf.Tensor:
        def at_depth(dtype: tf.DType) -> tf.Tensor:
            stored = tf.io.decode_png(file, channels, dtype)
            alpha = tf.image.convert_image_dtype(stored[..., 3:], tf.uint8)
            return tf.concat([_stretched(stored[..., :3], white), alpha], axis=-1)

        if white is None:
            return tf.io.decode_png(file, channels)
        return tf.cond(header[24] == 16, lambda: at_depth(tf.uint16), lambda: at_depth(tf.uint8))

    def on_white() -> tf.Tensor:
        pixels = tf.cast(decoded(4), tf.uint16)
        colour, alpha = pixels[..., :3], pixels[..., 3:]
        return tf.cast(tf.truncatediv(colour * alpha + (255 * (255 - alpha) + 127), 255), tf.uint8)

    # The alpha that TensorFlow adds to an opaque file of under 8 bits is nearly transparent.
    chunks = _split(file, b"IDAT")[0]
    has_alpha = (header[25] >= 4) | (tf.size(_split(chunks, b"tRNS")) > 1)
    return tf.cond(has_alpha, on_white, lambda: decoded(3))


def _stretched(stored: tf.Tensor, white: float | None) -> tf.Tensor:
    """uint8 levels in which `white` is 255. An 8-bit file is left alone if it could not hold that value."""
    if white is None or (stored.dtype == tf.uint8 and white >= 255):
        return stored
    if white == 1 and stored.dtype == tf.uint8:  # Pictures of black and white come as 0 and 1, or 0 and 255.
        return tf.cond(tf.reduce_max(stored) <= 1, lambda: stored * 255, lambda: stored)
    values = tf.cast(stored, tf.float64)
    message = f"An image has values above {white:g}, which is white for this model."
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_max(values) <= white, [message])]):
        return tf.cast(tf.round(values * (255 / white)), tf.uint8)


def _split(content: tf.Tensor, marker: tf.Tensor | bytes) -> tf.Tensor:
    """What precedes the first `marker` and what follows it, or just `content` if there is none."""
    return tf.raw_ops.StringSplitV2(input=[content], sep=marker, maxsplit=1).values


def _digits(count: int) -> tf.Tensor:
    return tf.constant([256**place for place in reversed(range(count))], tf.float64)


def _checked(file: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    fits = tf.reduce_prod(tf.cast(size, tf.float64)) <= MAX_PIXELS
    message = f"An image is over the limit of {MAX_PIXELS:,} pixels."
    with tf.control_dependencies([tf.debugging.Assert(fits, [message])]):
        return tf.identity(file)


def _orientation(file: tf.Tensor, marker: tf.Tensor) -> tf.Tensor:
    """The EXIF orientation, 1 to 8, which TensorFlow's decoders ignore. A TIFF block follows `marker`."""
    block = tf.strings.substr(_split(file, marker)[-1], 0, _LONGEST_EXIF)
    magic = tf.strings.substr(block, 0, 4)
    little_endian = magic == b"II*\0"

    def search() -> tf.Tensor:
        octets = tf.io.decode_raw(block, tf.uint8)

        def number(offset: tf.Tensor, length: int) -> tf.Tensor:
            where = tf.minimum(offset[..., None] + list(range(length)), tf.size(octets, tf.int64) - 1)
            places = tf.where(little_endian, _digits(length)[::-1], _digits(length))
            return tf.cast(
                tf.reduce_sum(tf.cast(tf.gather(octets, where), tf.float64) * places, -1), tf.int64
            )

        directory = number(tf.constant(4, tf.int64), 4)
        entries = directory + 2 + 12 * tf.range(number(directory, 2))
        values = number(entries + 8, 2)
        found = (number(entries, 2) == _ORIENTATION_TAG) & (values <= 8)
        return tf.cast(tf.maximum(tf.reduce_max(values * tf.cast(found, tf.int64)), 1), tf.int32)

    return tf.cond(little_endian | (magic == b"MM\0*"), search, lambda: tf.constant(1))


def _upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Orientations 1 to 4 flip no axis, the columns, both or the rows; 5 to 8 do so after a transposition."""

    def turned() -> tf.Tensor:
        flips = tf.gather([[False, False], [False, True], [True, True], [True, False]], (orientation - 1) % 4)
        transposed = tf.transpose(pixels, tf.where(orientation > 4, [1, 0, 2], [0, 1, 2]))
        return tf.reverse(transposed, tf.where(flips)[:, 0])

    return tf.ensure_shape(tf.cond(orientation > 1, turned, lambda: pixels), (None, None, 3))


def _resized(pixels: tf.Tensor, shape: Shape) -> tf.Tensor:
    """Like Pillow: across, then down, rounding to whole levels after each pass."""

    def stretch(image: tf.Tensor, height: tf.Tensor | int) -> tf.Tensor:
        return tf.floor(tf.image.resize(image, (height, shape[1]), antialias=True) + 0.5)

    size = tf.shape(pixels)[:2]
    return tf.cond(
        tf.reduce_all(size == shape[:2]),
        lambda: tf.cast(pixels, tf.float32),
        lambda: stretch(stretch(pixels, size[0]), shape[0]),
    )
