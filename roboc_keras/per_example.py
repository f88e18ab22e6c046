"""Arithmetic on float32 `(batch, ...)` tensors in which each example is on its own."""

from collections.abc import Callable

import tensorflow as tf


def clip(images: tf.Tensor) -> tf.Tensor:
    return tf.minimum(tf.maximum(images, 0.0), 1.0)


def in_range(images: tf.Tensor) -> tf.Tensor:
    """Whether all of each image lies in [0, 1], `(batch,)`. NaN does not."""
    return tf.reduce_all(flat((images >= 0) & (images <= 1)), axis=1)


def finite(values: tf.Tensor) -> tf.Tensor:
    """`values` with NaN as 0 and infinities as large numbers."""
    return tf.where(tf.math.is_nan(values), tf.zeros_like(values), tf.clip_by_value(values, -1e30, 1e30))


def finite_gradient(gradient: tf.Tensor, at: tf.Tensor | None = None) -> tf.Tensor:
    """The gradient at the images `at`, made finite so that a step can follow it. NaN becomes 0.

    An infinite entry would use up the whole of an L1 or L2 step, so it becomes tiny and keeps only its sign.
    The exception is a pixel at 0 or 1 whose gradient points into [0, 1]. That slope is real, like a square
    root's at 0, so the entry becomes as large as the largest finite one.
    """

    def mended() -> tf.Tensor:
        signs = tf.cast(gradient > 0, tf.float32) - tf.cast(gradient < 0, tf.float32)
        rest = tf.where(tf.math.is_finite(gradient), finite(gradient), 1e-30 * signs)
        if at is None:
            return rest
        inwards = ((at <= 0) & (signs > 0)) | ((at >= 1) & (signs < 0))
        steepest = tf.reduce_max(tf.abs(flat(rest)), axis=1)
        return tf.where(inwards & tf.math.is_inf(gradient), scaled(signs, steepest), rest)

    gradient = tf.convert_to_tensor(gradient)
    return tf.cond(tf.reduce_sum(tf.abs(gradient)) <= 1e30, lambda: gradient, mended)


def divided_by_largest(values: tf.Tensor) -> tf.Tensor:
    """Each example made finite and divided by its largest magnitude."""
    values = finite(values)
    return scaled(values, 1 / tf.maximum(tf.reduce_max(tf.abs(flat(values)), axis=1), 1e-37))


def flat(values: tf.Tensor) -> tf.Tensor:
    """`(batch, ...)` as `(batch, pixels)`, even for an empty batch."""
    shape = tf.shape(values)
    return tf.reshape(values, [shape[0], tf.reduce_prod(shape[1:])])


def sum_each(values: tf.Tensor) -> tf.Tensor:
    """The sum over each example, `(batch,)`."""
    return tf.reduce_sum(values, axis=list(range(1, len(values.shape))))


def broadcastable(numbers: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """One number per example, shaped to broadcast against `like`."""
    return tf.reshape(numbers, [-1] + [1] * (len(like.shape) - 1))


def scaled(values: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Each example times its own factor."""
    return values * broadcastable(factors, values)


def bisect(holds: Callable[[tf.Tensor], tf.Tensor], high: tf.Tensor) -> tf.Tensor:
    """Bisect [0, `high`] to float32 precision for the least value that `holds`; `high` itself must."""

    def halve(high: tf.Tensor, width: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.where(holds(high - width), high - width, high), width / 2

    return tf.while_loop(lambda *_: True, halve, (high, high / 2), maximum_iterations=24)[0]


def water_fill(
    needed: tf.Tensor, rate: tf.Tensor, room: tf.Tensor, weight: float | tf.Tensor = 1.0
) -> tf.Tensor:
    """Grow each entry at its `rate`, up to its `room`, until the weighted sum of all entries is `needed`.

    That is min(t · rate, room) for one t per example, or all the room if even that is not enough.
    The sum is concave and piecewise linear in t, so Newton's method from 0 never overshoots, and is exact
    after a few steps. That is far cheaper than sorting the knots.
    """
    gain = weight * rate

    def improve(time: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        size = scaled(rate, time)
        missing = needed - sum_each(weight * tf.minimum(size, room))
        slope = sum_each(gain * tf.cast(size < room, tf.float32))
        more = tf.clip_by_value(tf.math.divide_no_nan(missing, slope), 0.0, 1e30)
        more.set_shape(time.shape)
        return time + more, tf.reduce_any(more > 1e-5 * time)

    start = (tf.zeros_like(sum_each(rate)), tf.constant(True))
    time, _ = tf.while_loop(lambda _, moving: moving, improve, start, maximum_iterations=100)
    return tf.minimum(scaled(rate, time), room)
