"""Arrays as a `tf.data` stream that says which image is which."""

from typing import Any

import numpy as np
import tensorflow as tf

from roboc_keras.data import as_pixels


def indexed_batches(
    images: Any,
    labels: np.ndarray,
    order: tf.data.Dataset,
    batch_size: int,
    weights: np.ndarray | None = None,
) -> tf.data.Dataset:
    """Batches of `((images, indices), labels[, weights])` for the int64 indices in `order`.

    `images` needs only `shape` and indexing by an array, so it may be a memory map larger than memory.
    """
    columns = (
        [tf.constant(labels)] if weights is None else [tf.constant(labels), tf.cast(weights, tf.float32)]
    )

    def fetch(indices: tf.Tensor) -> tuple:
        pixels = tf.numpy_function(lambda chosen: as_pixels(images[chosen]), [indices], tf.float32)
        pixels = tf.ensure_shape(pixels, (None, *images.shape[1:]))
        return (pixels, indices), *(tf.gather(column, indices) for column in columns)

    options = tf.data.Options()
    # There is nothing to tune, and closing an iterator can wait out the tuner's ever longer sleep.
    options.autotune.enabled = False
    # Every worker draws the same batches and keeps its own part of each.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return order.batch(batch_size).map(fetch).prefetch(2).with_options(options)
