"""What attacks maximise. `logits` are float32 `(batch, classes)`; every result is `(batch,)`."""

from collections.abc import Callable

import tensorflow as tf

from roboc_keras.attacks import gradients
from roboc_keras.attacks.compiled import LogitsOf
from roboc_keras.attacks.examples import Examples


def fooled(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Whether the prediction is wrong. NaN logits are never right."""
    wrong = tf.not_equal(tf.argmax(logits, axis=1, output_type=tf.int32), tf.cast(labels, tf.int32))
    return wrong | tf.reduce_any(tf.math.is_nan(logits), axis=1)


def margin(logits: tf.Tensor, labels: tf.Tensor, targets: tf.Tensor | None = None) -> tf.Tensor:
    """The target's logit, or else the highest wrong one, less the true logit."""
    rival = tf.reduce_max(_wrong(logits, labels), axis=1) if targets is None else _of(logits, targets)
    return rival - _of(logits, labels)


def log_odds(logits: tf.Tensor, labels: tf.Tensor, targets: tf.Tensor | None = None) -> tf.Tensor:
    """log((1 - p) / p) for the true class, or log(p / (1 - p)) for a target.

    This rises with the cross-entropy, so its gradient points the same way. But that of the cross-entropy
    loses the true class to rounding at a logit gap of 17, and is zero from about 100.
    """
    if targets is not None:
        return -log_odds(logits, targets)
    return tf.reduce_logsumexp(_wrong(logits, labels), axis=1) - _of(logits, labels)


def cross_entropy(logits: tf.Tensor, labels: tf.Tensor, targets: tf.Tensor | None = None) -> tf.Tensor:
    """As other libraries compute it, saturation included."""
    if targets is not None:
        return -cross_entropy(logits, targets)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def classes_for_dlr(targeted: bool) -> int:
    return 4 if targeted else 3


def dlr(logits: tf.Tensor, labels: tf.Tensor, targets: tf.Tensor | None = None) -> tf.Tensor:
    """The margin over the spread of the top logits (Croce and Hein, 2020, Eq. 6 and 7).

    It needs three classes, or four with a target. With fewer, this is the margin itself.
    """
    needed = classes_for_dlr(targets is not None)
    count = tf.minimum(tf.shape(logits)[1], needed)  # A SavedModel may not state its number of classes.
    top = tf.math.top_k(logits, count).values
    spread = top[:, 0] - (top[:, tf.minimum(2, count - 1)] + top[:, -1]) / 2 + 1e-12
    return margin(logits, labels, targets) / tf.where(count < needed, 1.0, spread)


LOSSES: dict[str, Callable[..., tf.Tensor]] = {
    "ce": log_odds,
    "plain_ce": cross_entropy,
    "dlr": dlr,
    "margin": margin,
}


def require_loss(loss: str) -> None:
    if not isinstance(loss, str) or loss not in LOSSES:
        raise ValueError(f"`loss` must be one of {', '.join(LOSSES)}, but is {loss!r}.")


def objective(loss: str, logits: tf.Tensor, examples: Examples) -> tf.Tensor:
    """The named loss, aimed at the examples' target or rival if they have one."""
    if examples.target is None:
        return LOSSES[loss](logits, examples.labels, examples.rival)
    # A target must overtake whichever class leads, which need not be the true one.
    leader = tf.argmax(_wrong(logits, examples.target), axis=1, output_type=tf.int32)
    return LOSSES[loss](logits, leader, examples.target)


def succeeded(logits: tf.Tensor, examples: Examples) -> tf.Tensor:
    """Whether the prediction is the target or, without one, any wrong class."""
    return fooled(logits, examples.labels) if examples.target is None else ~fooled(logits, examples.target)


def probe(logits_of: LogitsOf, candidate: tf.Tensor, examples: Examples, loss: str) -> tuple[tf.Tensor, ...]:
    """The loss at `candidate`, its gradient, and whether it is a success, from one pass each way."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(candidate)
        logits = logits_of(candidate)
        value = objective(loss, logits, examples)
    return value, gradient(tape, value, candidate), succeeded(logits, examples)


def gradient(tape: tf.GradientTape, value: tf.Tensor, candidate: tf.Tensor) -> tf.Tensor:
    """Zero, not None, where the classifier blocks gradients. Entries that are not finite stay as they are."""
    result = tf.convert_to_tensor(tape.gradient(value, candidate, unconnected_gradients="zero"))
    result.set_shape(candidate.shape)
    gradients.note(result)
    return result


def _of(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(_is(classes, logits), logits, 0.0), axis=1)


def _wrong(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.where(_is(labels, logits), -float("inf"), logits)


def _is(classes: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.one_hot(classes, tf.shape(logits)[1], on_value=True, off_value=False)
