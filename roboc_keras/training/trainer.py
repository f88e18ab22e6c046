"""Adversarial training as an ordinary Keras model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from roboc_keras import inputs
from roboc_keras.adapters import require_keras
from roboc_keras.attacks import PGD
from roboc_keras.attacks.pgd import even_step
from roboc_keras.balls import Linf
from roboc_keras.objectives import ImageFunction, Network, Objective
from roboc_keras.per_example import in_range
from roboc_keras.training import balance, replicas
from roboc_keras.training.augmentation import ShiftAndFlip
from roboc_keras.training.batches import indexed_batches
from roboc_keras.training.replicated_model import ReplicatedModel
from roboc_keras.training.warm_start import COLD_STEPS, PerturbationStore

PRECISIONS = ("float32", "bfloat16", "float16")
RESTART_SHARE = 0.3
"""The share of warm starts that begin afresh, so that no image is stuck with a stale perturbation."""


class AdversarialTrainer(ReplicatedModel):
    """Trains `classifier` in place, through `compile`, `fit` and `evaluate`.

    Each step attacks the batch in inference mode, then minimises `objective` in training mode.
    Build the classifier and the trainer inside a `tf.distribute` scope to train on many devices.

    Args:
        classifier: a Keras model from images in [0, 1] to logits.
        objective: the method, such as `rk.objectives.Compactness(alpha=0.3)`.
        attack: the inner attack. Its ball is the threat that training defends against.
        ramp_steps: ε grows quadratically from zero over this many optimizer steps.
        warm_start: start each image's attack from its last perturbation. This needs arrays, an Linf ball
            and at most 2³⁰ pixel values in all; otherwise attacks start cold, with at least `COLD_STEPS`.
        noise: first move each image by uniform noise of this many ε, and attack the ball around that. With
            `FGSM` this is N-FGSM (de Jorge et al., 2022), which a network evades far less easily.
        class_counts: the number of training images of each class, to learn uneven classes alike.
        augmentation: applied to every training batch before the attack.
        precision: the arithmetic of training. Weights, logits and perturbations stay float32.
        seed: of the random starts, augmentation, dropout and the order of arrays.
    """

    def __init__(
        self,
        classifier: keras.Model,
        objective: Objective,
        attack: PGD,
        *,
        ramp_steps: int = 0,
        warm_start: bool = False,
        noise: float = 0.0,
        class_counts: Sequence[float] | None = None,
        augmentation: ShiftAndFlip | None = None,
        precision: str = "float32",
        seed: int = 0,
        **kwargs: Any,
    ):
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"AdversarialTrainer needs TensorFlow, but Keras runs on {keras.backend.backend()}. Set "
                "KERAS_BACKEND=tensorflow. OrthogonalDense and CompactnessLoss work on every backend."
            )
        require_keras(classifier, "Training")
        if not isinstance(attack, PGD):
            raise TypeError(f"`attack` must be an rk.attacks.PGD or FGSM, not {type(attack).__name__}.")
        if precision not in PRECISIONS:
            raise ValueError(f"`precision` must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
        if objective.needs_bounds and not isinstance(attack.ball, Linf):
            raise ValueError(f"A bound weight above 0 needs an Linf ball, not {attack.ball}.")
        if noise and (warm_start or not noise > 0):
            raise ValueError(f"`noise` must be 0 or more, and 0 with a warm start, but is {noise}.")
        # Float32 whatever the global policy, or Keras would round the images on their way in.
        super().__init__(dtype="float32", **kwargs)
        self.classifier, self.objective, self.attack = classifier, objective, attack
        self.ramp_steps, self.warm_start, self.augmentation = ramp_steps, warm_start, augmentation
        self.noise, self.precision, self.seed = noise, precision, seed
        self.log_priors = None if class_counts is None else balance.log_priors(class_counts)
        self.store: PerturbationStore | None = None
        self.clean_accuracy = keras.metrics.SparseCategoricalAccuracy(name="clean_accuracy")
        self.attacked_accuracy = keras.metrics.SparseCategoricalAccuracy(name="attacked_accuracy")
        if classifier.built:
            objective.check(classifier)

    @property
    def cold_attack(self) -> PGD:
        """The attack on images that have no stored perturbation."""
        attack = self.attack
        if self.warm_start and attack.steps < COLD_STEPS:
            return replace(attack, steps=COLD_STEPS, step_size=even_step(attack.ball.epsilon, COLD_STEPS))
        return attack

    def call(self, images: Any, training: bool = False) -> tf.Tensor:
        return self.classifier(_split_indices(images)[0], training=training)

    def compile(self, optimizer: Any = "adam", loss: None = None, **kwargs: Any) -> None:
        """As in Keras, but without a loss. `metrics` are computed on the clean images."""
        if loss is not None:
            raise ValueError("The trainer's loss is its objective. Call `compile` without `loss`.")
        optimizer = keras.optimizers.get(optimizer)
        if self.precision == "float16" and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        self.has_metrics = bool(kwargs.get("metrics") or kwargs.get("weighted_metrics"))
        super().compile(optimizer=optimizer, **kwargs)

    def fit(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As in Keras. Arrays are checked first, and are read a batch at a time."""
        if y is None:
            return super().fit(x, y, batch_size, *args, **kwargs)
        images, labels = inputs.checked(x, y)
        with self.distribute_strategy.scope():
            self._build_classifier(images.shape)
        arrays = [*inputs.checked(images, labels, self.classifier), kwargs.pop("sample_weight", None)]
        if (share := kwargs.pop("validation_split", 0.0)) and kwargs.get("validation_data") is None:
            cut = int(len(arrays[0]) * (1 - share))
            if not 0 < cut < len(arrays[0]):
                raise ValueError(f"`validation_split={share}` leaves no images to train or to validate on.")
            kwargs["validation_data"] = tuple(array[cut:] for array in arrays if array is not None)
            arrays = [array if array is None else array[:cut] for array in arrays]
        elif isinstance(held_out := kwargs.get("validation_data"), tuple | list):
            inputs.checked(held_out[0], held_out[1], self.classifier)
        images, labels, weights = arrays
        self.prepare_warm_starts(images.shape)
        order = tf.data.Dataset.range(len(images))
        if kwargs.pop("shuffle", True):
            order = order.shuffle(len(images), seed=self.seed)
        kwargs.setdefault("validation_batch_size", batch_size)
        batches = indexed_batches(images, labels, order, batch_size or 32, weights)
        return super().fit(batches, None, None, *args, shuffle=False, **kwargs)

    def prepare_warm_starts(self, shape: tuple[int, ...]) -> None:
        """Make room for the warm starts of a training set of this shape, where they apply."""
        if self.store is not None and self.store.shape == tuple(shape):
            return
        wanted = self.warm_start and self.objective.needs_attack and isinstance(self.attack.ball, Linf)
        had_store = self.store is not None
        with self.distribute_strategy.scope():
            self.store = PerturbationStore(shape) if wanted and PerturbationStore.fits(shape) else None
        if had_store or self.store is not None:
            self.train_function = None

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Save the classifier alone, so that `ModelCheckpoint` writes a model that is ready for use."""
        self.classifier.save(filepath, *args, **kwargs)

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        images, labels, weights, indices = self._unpack(data)
        step, examples = self.optimizer.iterations, tf.shape(images)[0]
        batch = replicas.sum_over_all(tf.cast(examples, tf.float32))
        images, labels, weights = replicas.borrow_if_empty(images, labels, weights)
        move_seed, attack_seed, layer_seed = tf.unstack(tf.random.split(replicas.seed(self.seed, step), 3))
        self._reseed(self.classifier, layer_seed)

        radius = tf.minimum(tf.cast(step + 1, tf.float32) / max(self.ramp_steps, 1), 1.0) ** 2
        if self.augmentation:
            images = self.augmentation(images, move_seed)
        if self.objective.needs_attack and self.store is not None and indices is not None:
            attacked = self._attack_warm(images, labels, indices, radius, attack_seed, move_seed)
        else:
            attacked = self._attack_cold(images, labels, radius, attack_seed, self.precision)

        with tf.GradientTape() as tape:
            network = Network(self.classifier, self.precision, True, self.log_priors)
            losses = self.objective(network, images, attacked, labels, radius * self.attack.ball.epsilon)
            losses = weights * losses + sum(self.classifier.losses)
            # Dividing by the whole batch keeps the update the same however unevenly replicas share it.
            scaled = self.optimizer.scale_loss(tf.reduce_sum(losses[:examples]) / batch)
        gradients = tape.gradient(scaled, self.trainable_weights)
        # Weight decay and the step count need no gradient, so they would not wait for the check of `images`.
        with tf.control_dependencies([images]):
            self._descend(gradients)

        logits = Network(self.classifier).logits(images)[:examples] if self.has_metrics else None
        return self._log(losses[:examples], labels[:examples], logits, weights[:examples])

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        """`attacked_accuracy` is under the training attack alone, so it overstates: see `rk.evaluate`."""
        images, labels, weights, _ = self._unpack(data)
        examples = tf.shape(images)[0]
        images, labels, weights = replicas.borrow_if_empty(images, labels, weights)
        network = Network(self.classifier)
        attacked = self._attack_cold(images, labels, 1.0, replicas.seed(self.seed, 0), "float32")
        losses = self.objective(network, images, attacked, labels, self.attack.ball.epsilon)
        losses = weights * losses + sum(self.classifier.losses)
        logits = network.logits(images)
        self.clean_accuracy.update_state(labels, logits, weights)
        reported = [self.clean_accuracy]
        if self.objective.needs_attack:
            self.attacked_accuracy.update_state(labels, network.logits(attacked), weights)
            reported.append(self.attacked_accuracy)
        return self._log(
            losses[:examples], labels[:examples], logits[:examples], weights[:examples], *reported
        )

    def wrap_step(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """XLA drops the check of the pixels in `_unpack`, so repeat it outside the compiled step."""

        def checked_step(data: Any) -> Any:
            images, labels, _ = keras.utils.unpack_x_y_sample_weight(data)
            if labels is None:  # From `predict`, which is the classifier's own.
                return step(data)
            shares = self.distribute_strategy.experimental_local_results(_split_indices(images)[0])
            with tf.control_dependencies([_checked_pixels(share) for share in shares]):
                return step(data)

        return checked_step if self.jit_compile else step

    def _unpack(self, data: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor | None]:
        images, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
        images, indices = _split_indices(images)
        self._build_classifier(images.shape)
        images, labels = _checked_pixels(images), _class_indices(labels)
        weights = (
            tf.ones(tf.shape(labels)) if weights is None else tf.reshape(tf.cast(weights, tf.float32), [-1])
        )
        return images, labels, weights, indices

    def _build_classifier(self, shape: tuple[int, ...]) -> None:
        if self.augmentation and len(shape) != 4:
            raise ValueError(f"`augmentation` needs images (N, H, W, C), but the inputs are {tuple(shape)}.")
        if not self.classifier.built:
            with tf.init_scope():
                self.classifier(keras.KerasTensor((None, *shape[1:])))
        self.objective.check(self.classifier)
        if self.log_priors is not None:
            with tf.init_scope():
                classes = inputs.class_count(self.classifier, tuple(shape[1:]))
            if classes != len(self.log_priors):
                raise ValueError(f"There are {len(self.log_priors)} `class_counts` for {classes} classes.")

    def _attack_loss(self, images: tf.Tensor, labels: tf.Tensor, precision: str) -> ImageFunction:
        # Inference mode, or the attack would shift the BatchNorm statistics.
        network = Network(self.classifier, precision, log_priors=self.log_priors)
        loss_of = self.objective.attack_loss(network, images, labels)
        # Attacks follow only the gradient's direction, so it is free to keep it above float16's floor.
        return (lambda candidates: 256.0 * loss_of(candidates)) if precision == "float16" else loss_of

    def _attack_cold(
        self, images: tf.Tensor, labels: tf.Tensor, radius: tf.Tensor, seed: tf.Tensor, precision: str
    ) -> tf.Tensor:
        if not self.objective.needs_attack:
            return images
        attack, loss_of = self.cold_attack, self._attack_loss(images, labels, precision)
        if self.noise:
            noise_seed, seed = tf.unstack(tf.random.split(seed))
            around = replace(attack.ball, epsilon=self.noise * radius * attack.ball.epsilon)
            images = around.random_start(images, noise_seed)
        return attack.maximise(loss_of, images, seed=seed, radius=radius)

    def _attack_warm(
        self,
        images: tf.Tensor,
        labels: tf.Tensor,
        indices: tf.Tensor,
        radius: tf.Tensor,
        seed: tf.Tensor,
        move_seed: tf.Tensor,
    ) -> tf.Tensor:
        assert self.store is not None
        ball = replace(self.attack.ball, epsilon=radius * self.attack.ball.epsilon)
        examples = tf.shape(indices)[0]
        stored = self.store.read(tf.pad(indices, [[0, tf.shape(images)[0] - examples]]))
        if self.augmentation:
            stored = self.augmentation(stored, move_seed)
        restart_seed, start_seed = tf.unstack(tf.random.split(seed))
        axes = range(1, images.shape.rank)
        draws = tf.random.stateless_uniform([tf.shape(images)[0], *(1 for _ in axes)], restart_seed)
        restarted = draws < RESTART_SHARE
        unseen = tf.reduce_max(tf.abs(stored), axis=list(axes), keepdims=True) == 0
        resumed = tf.clip_by_value(images + ball.epsilon * stored, 0.0, 1.0)
        start = tf.where(restarted | unseen, ball.random_start(images, start_seed), resumed)

        loss_of = self._attack_loss(images, labels, self.precision)
        attacked = self.attack.maximise(loss_of, images, seed=seed, start=start, radius=radius)
        found = tf.math.divide_no_nan(attacked - images, ball.epsilon)
        if self.augmentation:
            found = self.augmentation.undo(found, move_seed)
        self.store.write(indices, found[:examples])
        return attacked

    def _log(
        self,
        losses: tf.Tensor,
        labels: tf.Tensor,
        logits: tf.Tensor,
        weights: tf.Tensor,
        *reported: keras.Metric,
    ) -> dict[str, tf.Tensor]:
        mean_loss = self.metrics[0]
        mean_loss.update_state(losses)
        logs = {metric.name: metric.result() for metric in (mean_loss, *reported)}
        if self.has_metrics:
            results = self.compute_metrics(None, labels, logits, weights)
            own = {self.clean_accuracy.name, self.attacked_accuracy.name}
            logs |= {name: value for name, value in results.items() if name not in own}
        return self._reducible(logs)


def _split_indices(images: Any) -> tuple[tf.Tensor, tf.Tensor | None]:
    return (images[0], images[1]) if isinstance(images, tuple | list) else (images, None)


def _checked_pixels(images: tf.Tensor) -> tf.Tensor:
    """`images` as float32. Whatever uses the result waits for the check, so a bad batch changes nothing."""
    images = tf.cast(images, tf.float32)
    check = tf.debugging.Assert(
        tf.reduce_all(in_range(images)),
        ["`images` must lie in [0, 1]. Divide by 255, and normalise inside the model."],
    )
    with tf.control_dependencies([check]):
        return tf.identity(images)


def _class_indices(labels: tf.Tensor) -> tf.Tensor:
    """Labels of shape `(batch,)`, `(batch, 1)` or one-hot, as int32 `(batch,)`."""
    if labels.shape.rank == 2 and labels.shape[1] != 1:
        return tf.argmax(labels, axis=1, output_type=tf.int32)
    return tf.cast(tf.reshape(labels, [-1]), tf.int32)
