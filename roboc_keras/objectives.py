"""What training minimises. A method is a small objective on the trainer's one `train_step`.

Every objective has the form

    natural + robust_weight · [(1 − λ) · robust + λ · bound]

where `natural` sees the clean images, `robust` the attacked ones, `bound` the whole Linf box around
each image, and λ is `bound_weight`. Losses are per example: float32 `(batch,)`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import bounds, forward, heads
from roboc_keras.forward.normalization import adapting_layers, with_batch_statistics
from roboc_keras.layers import CenterDense
from roboc_keras.losses import center_distance

ImageFunction = Callable[[tf.Tensor], tf.Tensor]


@dataclass
class Network:
    """A classifier as an objective sees it during one step: in one mode and one precision.

    `log_priors` are the logarithms of the classes' relative sizes. Added to the logits in training, they
    account for the sizes, so that the network itself learns to treat classes alike (Menon et al., 2021).
    """

    classifier: keras.Model
    dtype: str = "float32"
    training: bool = False
    log_priors: np.ndarray | None = None
    _clean: tuple[tf.Tensor, tf.Tensor] | None = field(default=None, init=False, repr=False)

    @cached_property
    def logits(self) -> ImageFunction:
        run = forward.logits(self.classifier, dtype=self.dtype, training=self.training)
        return lambda images: self.with_priors(run(images))

    @cached_property
    def features(self) -> ImageFunction:
        with tf.init_scope():
            encoder = heads.encoder(self.classifier)
        return forward.forward(encoder, dtype=self.dtype, training=self.training)

    @cached_property
    def head(self) -> keras.Layer:
        return heads.head(self.classifier)

    def with_priors(self, logits: tf.Tensor) -> tf.Tensor:
        return logits if self.log_priors is None else logits + self.log_priors

    def log_prior(self, labels: tf.Tensor) -> tf.Tensor:
        return tf.zeros(tf.shape(labels)) if self.log_priors is None else tf.gather(self.log_priors, labels)

    def clean_logits(self, images: tf.Tensor) -> tf.Tensor:
        """`logits(images)`, from one pass however many terms ask for it."""
        if self._clean is None or self._clean[0] is not images:
            self._clean = images, self.logits(images)
        return self._clean[1]


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The base of all methods. As it stands it is PGD adversarial training (Madry et al., 2018).

    Args:
        bound_weight: λ, the part of the robust term that goes to interval bounds. Needs an Linf ball.
        natural_share, bound_share: the part of each batch on which that term is computed. Below 1 it is
            a cheaper estimate of the same loss, unbiased as long as the batches are shuffled.
    """

    bound_weight: float = 0.0
    natural_share: float = 1.0
    bound_share: float = 1.0

    def __post_init__(self) -> None:
        _require_fraction("bound_weight", self.bound_weight)
        for name in ("natural_share", "bound_share"):
            if not 0 < getattr(self, name) <= 1:
                raise ValueError(f"`{name}` must lie in (0, 1], but is {getattr(self, name)}.")

    @property
    def robust_weight(self) -> float:
        return 1.0

    @property
    def has_natural_term(self) -> bool:
        return type(self).natural is not Objective.natural

    @property
    def needs_attack(self) -> bool:
        return self.robust_weight > 0 and self.bound_weight < 1

    @property
    def needs_bounds(self) -> bool:
        return self.robust_weight > 0 and self.bound_weight > 0

    def check(self, classifier: keras.Model) -> None:
        """Raise `ValueError` if this objective cannot train `classifier`."""
        if self.needs_bounds and (obstacle := bounds.obstacle(classifier)):
            raise ValueError(f"A bound weight above 0 needs interval bounds. {obstacle}")

    def attack_loss(self, network: Network, images: tf.Tensor, labels: tf.Tensor) -> ImageFunction:
        """What the inner attack maximises, as a function of the candidate images."""
        logits = network.logits
        return lambda candidates: _cross_entropy(logits(candidates), labels)

    def natural(self, network: Network, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.zeros(tf.shape(labels))

    def robust(
        self, network: Network, images: tf.Tensor, attacked: tf.Tensor, labels: tf.Tensor
    ) -> tf.Tensor:
        return self.attack_loss(network, images, labels)(attacked)

    def bound(self, network: Network, margins: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The loss of `margins`, upper bounds of z_k − z_y: here the worst cross-entropy they allow."""
        return tf.reduce_logsumexp(network.with_priors(margins), axis=1) - network.log_prior(labels)

    def __call__(
        self, network: Network, images: tf.Tensor, attacked: tf.Tensor, labels: tf.Tensor, epsilon: tf.Tensor
    ) -> tf.Tensor:
        def natural(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            if shares_statistics and not self.has_natural_term:
                network.logits(images)
            return self.natural(network, images, labels)

        def natural_term() -> tf.Tensor:
            return _on_share(self.natural_share, natural, images, labels)

        shares_statistics = self.needs_bounds and network.training and adapting_layers(network.classifier)
        if not shares_statistics:
            return natural_term() + self._robust_terms(network, images, attacked, labels, epsilon)
        # A box has no statistics of its own. The clean images' serve every term, so all see one network.
        loss, statistics = with_batch_statistics(network.classifier, natural_term)
        with statistics:
            inferring = replace(network, training=False)
            return loss + self._robust_terms(inferring, images, attacked, labels, epsilon)

    def _robust_terms(
        self, network: Network, images: tf.Tensor, attacked: tf.Tensor, labels: tf.Tensor, epsilon: tf.Tensor
    ) -> tf.Tensor:
        def bound(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            lower, upper = tf.maximum(images - epsilon, 0.0), tf.minimum(images + epsilon, 1.0)
            margins = bounds.margin_bounds(network.classifier, lower, upper, labels, dtype=network.dtype)
            return self.bound(network, margins, labels)

        loss = 0.0
        if self.needs_attack:
            loss += (1 - self.bound_weight) * self.robust(network, images, attacked, labels)
        if self.needs_bounds:
            loss += self.bound_weight * _on_share(self.bound_share, bound, images, labels)
        return self.robust_weight * loss


@dataclass(frozen=True)
class _Mixture(Objective):
    """An objective that gives clean images the weight `alpha`, and the robust terms the rest."""

    alpha: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_fraction("alpha", self.alpha)

    @property
    def robust_weight(self) -> float:
        return 1 - self.alpha

    @property
    def has_natural_term(self) -> bool:
        return self.alpha > 0


@dataclass(frozen=True)
class Compactness(_Mixture):
    """α‖f(x) − w_y‖²/P + (1 − α) max ‖f(x′) − w_y‖²/P (Xu, Li and Yang, 2021, Eq. 3.10).

    Needs a head of fixed centres, such as `OrthogonalDense`. α = 1 is clean training and runs no attack.
    With a `cross_entropy_weight` γ, each distance gets γ · (s²/P) · CE(`SHARPNESS` · z/s²) beside it.
    The bound term is (s²/P) · `BOUND_SCALE` · logsumexp(`BOUND_SHARPNESS` · u/s²), for margin bounds u.
    Logits grow with s² and distances with s²/P, so the terms keep their balance whatever the head's size.
    """

    SHARPNESS = 6.0
    BOUND_SCALE = 0.2
    BOUND_SHARPNESS = 12.0

    alpha: float = 0.3
    cross_entropy_weight: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_weight("cross_entropy_weight", self.cross_entropy_weight)

    def check(self, classifier: keras.Model) -> None:
        if not isinstance(head := heads.head(classifier), CenterDense):
            raise ValueError(
                f"Compactness needs a classifier that ends in rk.OrthogonalDense, not {type(head).__name__}. "
                "Convert it with rk.with_orthogonal_head(model)."
            )
        super().check(classifier)

    def attack_loss(self, network: Network, images: tf.Tensor, labels: tf.Tensor) -> ImageFunction:
        features_of, head = network.features, network.head
        gap, width = head.scale**2, head.kernel.shape[0]

        def loss_of(candidates: tf.Tensor) -> tf.Tensor:
            features = features_of(candidates)
            # A distance has no logits to add priors to, so the images of a small class weigh more.
            loss = center_distance(features, labels, head.kernel) * tf.exp(-network.log_prior(labels))
            if self.cross_entropy_weight:
                logits = network.with_priors(self.SHARPNESS / gap * tf.matmul(features, head.kernel))
                loss += self.cross_entropy_weight * gap / width * _cross_entropy(logits, labels)
            return loss

        return loss_of

    def natural(self, network: Network, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        if self.alpha == 0:
            return super().natural(network, images, labels)
        return self.alpha * self.attack_loss(network, images, labels)(images)

    def bound(self, network: Network, margins: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        gap, width = network.head.scale**2, network.head.kernel.shape[0]
        sharpened = self.BOUND_SHARPNESS / gap * margins
        return gap / width * self.BOUND_SCALE * super().bound(network, sharpened, labels)


@dataclass(frozen=True)
class CrossEntropy(_Mixture):
    """α CE(x) + (1 − α) max CE(x′), on any head. α = 1 is standard training, α = 0 adversarial training."""

    alpha: float = 0.0

    def natural(self, network: Network, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        if self.alpha == 0:
            return super().natural(network, images, labels)
        return self.alpha * _cross_entropy(network.logits(images), labels)


@dataclass(frozen=True)
class _Paired(Objective):
    """An objective that compares the logits of each image and its attacked twin, with the weight `beta`."""

    beta: float

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_weight("beta", self.beta)


@dataclass(frozen=True)
class LogitPairing(_Paired):
    """½ CE(x) + ½ CE(x′) + β · mean (z(x) − z(x′))², where x′ maximises CE (Kannan et al., 2018).

    The mean is over the classes, and β is 0.5, as in the authors' code.
    """

    beta: float = 0.5

    @property
    def robust_weight(self) -> float:
        return 0.5

    def natural(self, network: Network, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return 0.5 * _cross_entropy(network.clean_logits(images), labels)

    def robust(
        self, network: Network, images: tf.Tensor, attacked: tf.Tensor, labels: tf.Tensor
    ) -> tf.Tensor:
        clean, logits = network.clean_logits(images), network.logits(attacked)
        pairing = tf.reduce_mean(tf.square(clean - logits), axis=1)
        return _cross_entropy(logits, labels) + self.beta / self.robust_weight * pairing


@dataclass(frozen=True)
class Trades(_Paired):
    """CE(x) + β max KL(p(x) ‖ p(x′)) (Zhang et al., 2019). The gradient flows through both p.

    The divergence is flat at the clean image, so the attack needs its random start.
    """

    beta: float = 6.0

    @property
    def robust_weight(self) -> float:
        return self.beta

    def natural(self, network: Network, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return _cross_entropy(network.clean_logits(images), labels)

    def attack_loss(self, network: Network, images: tf.Tensor, labels: tf.Tensor) -> ImageFunction:
        clean, logits = tf.nn.log_softmax(network.clean_logits(images)), network.logits
        return lambda candidates: tf.reduce_sum(
            tf.exp(clean) * (clean - tf.nn.log_softmax(logits(candidates))), axis=1
        )


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def _on_share(
    share: float, loss_of: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], images: tf.Tensor, labels: tf.Tensor
) -> tf.Tensor:
    """`loss_of` on the head of the batch, scaled and padded with zeros so that its mean stands for all."""
    if share == 1:
        return loss_of(images, labels)
    batch = tf.shape(labels)[0]
    count = tf.cast(tf.math.ceil(share * tf.cast(batch, tf.float32)), tf.int32)
    loss = loss_of(images[:count], labels[:count]) * tf.cast(batch / count, tf.float32)
    return tf.pad(loss, [[0, batch - count]])


def _require_weight(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"`{name}` must be a finite number, 0 or more, but is {value}.")


def _require_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"`{name}` must lie in [0, 1], but is {value}.")
