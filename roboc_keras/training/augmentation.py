"""The paper's augmentation, as a rearrangement of pixels that can also be applied to perturbations."""

from dataclasses import dataclass

import tensorflow as tf


@dataclass(frozen=True)
class ShiftAndFlip:
    """Reflect-pad by `padding`, crop at random to the original size, and mirror half of the images.

    Arrays are `(batch, height, width, channels)`; the int32 `(2,)` `seed` decides every image's move.
    """

    padding: int = 4
    flip: bool = True

    def __call__(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        rows, columns, down, across, mirrored = self._draw(images, seed)
        return _rearrange(images, rows + down, tf.where(mirrored, columns[::-1], columns) + across)

    def undo(self, moved: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Put pixels back where they came from. Those that were cropped away get a neighbour's value."""
        rows, columns, down, across, mirrored = self._draw(moved, seed)
        return _rearrange(moved, rows - down, tf.where(mirrored, columns[::-1] + across, columns - across))

    def _draw(self, images: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        shape = tf.shape(images)
        draws = tf.random.stateless_uniform([3, shape[0], 1], seed)
        down, across = tf.unstack(tf.cast(draws[:2] * (2 * self.padding + 1), tf.int32) - self.padding, num=2)
        return tf.range(shape[1]), tf.range(shape[2]), down, across, (draws[2] < 0.5) & self.flip


def _rearrange(images: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """Pixel (i, j) of each result is pixel (`rows[i]`, `columns[j]`) of its image, reflected at the edges."""
    moved = images
    for axis, places in ((1, rows), (2, columns)):
        last = tf.shape(images)[axis] - 1
        moved = tf.gather(
            moved, last - tf.abs(places % tf.maximum(2 * last, 1) - last), axis=axis, batch_dims=1
        )
    return tf.ensure_shape(moved, images.shape)
