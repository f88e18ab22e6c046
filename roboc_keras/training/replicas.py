"""What a training step needs from the other replicas. With one replica each function is trivial."""

from typing import Any

import tensorflow as tf


def count() -> int:
    return tf.distribute.get_replica_context().num_replicas_in_sync


def sum_over_all(values: Any) -> Any:
    """The sum of each tensor in `values` over all replicas."""
    return tf.distribute.get_replica_context().all_reduce("SUM", values) if count() > 1 else values


def joined(values: list[tf.Tensor]) -> list[tf.Tensor]:
    """Each tensor in `values` for the whole batch, from the parts that the replicas hold."""
    if count() == 1:
        return values
    # A tensor that is an input of the step has no device, and TensorFlow gathers to a tensor's device.
    return tf.distribute.get_replica_context().all_gather([tf.identity(value) for value in values], axis=0)


def seed(base: int, step: tf.Tensor) -> tf.Tensor:
    """A stateless int32 `(2,)` seed that differs between steps and replicas, and repeats between runs."""
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    return tf.stack([base, tf.cast(step, tf.int32) * count() + tf.cast(replica, tf.int32)])


def borrow_if_empty(images: tf.Tensor, *columns: tf.Tensor) -> list[tf.Tensor]:
    """Give one stand-in example, with zeros in `columns`, to a replica that a short batch left with none.

    The moments of no images are NaN, and would reach the BatchNorm statistics that all replicas share.
    The stand-in is borrowed from the other replicas, so that its statistics are those of real images.
    """
    if count() == 1:
        return [images, *columns]
    own = tf.minimum(tf.shape(images)[0], 1)
    firsts, holders = sum_over_all(
        [tf.reduce_sum(images[:1], axis=0, keepdims=True), tf.cast(own, tf.float32)]
    )
    stand_in = (firsts / holders)[: 1 - own]
    return [tf.concat([images, stand_in], axis=0), *(tf.pad(column, [[0, 1 - own]]) for column in columns)]
