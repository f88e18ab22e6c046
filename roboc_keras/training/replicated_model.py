"""Repairs that make Keras's `fit` give one result on any number of replicas, and run on many workers."""

from typing import Any

import keras
import tensorflow as tf

from roboc_keras.internals.keras import ModelWithHooks, clip_gradients
from roboc_keras.training import replicas


class ReplicatedModel(ModelWithHooks):
    @staticmethod
    def _reseed(model: keras.Model, seed: tf.Tensor) -> None:
        """Keras gives every replica the same dropout masks, and leaves their state out of weight files."""
        weights = {id(weight) for weight in model.weights}
        states = [variable for variable in model.variables if id(variable) not in weights]
        for number, state in enumerate(states):
            state.assign(tf.cast(tf.random.fold_in(seed, number) % (1 << 30), state.dtype))

    def _descend(self, gradients: list[tf.Tensor | None]) -> None:
        pairs = [pair for pair in zip(gradients, self.trainable_weights, strict=True) if pair[0] is not None]
        if not pairs:
            raise ValueError("The classifier has no trainable weights on which the objective depends.")
        gradients, weights = map(list, zip(*pairs, strict=True))
        optimizer: Any = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
        if replicas.count() > 1 and (clips or optimizer is not self.optimizer):
            # Keras clips each replica's gradient before it sums them, and looks for an overflow on the first
            # replica alone. So each gets an equal part of the sum, which is clipped at its true scale.
            scale = self.optimizer.scale_loss(tf.ones([]))
            summed = replicas.sum_over_all([tf.convert_to_tensor(gradient) for gradient in gradients])
            clipped = clip_gradients(optimizer, [gradient / scale for gradient in summed])
            # Clipping by value would hide an overflow, which 0 · ∞ = NaN keeps in sight.
            gradients = [
                part * (scale / replicas.count()) + 0 * whole
                for part, whole in zip(clipped, summed, strict=True)
            ]
        self.optimizer.apply(gradients, weights)

    def _reducible(self, logs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        if isinstance(self.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy):
            # Between workers Keras averages logs along their first axis, which a scalar lacks.
            return {name: value[None] for name, value in logs.items()}
        return logs

    def epoch_logs(self, last_logs: dict[str, Any]) -> dict[str, Any]:
        """Read an epoch's figures from the metrics: the last step's logs misweight uneven replicas."""
        results = self.get_metrics_result()
        return {name: results[name] for name in last_logs}

    def batch_to_build_on(self, dataset: Any) -> Any:
        """Build from the batches' shapes. Keras averages real ones, which fails if their sizes differ."""
        return tf.nest.map_structure(
            lambda spec: tf.nest.flatten(spec, expand_composites=True)[0], dataset.element_spec
        )
