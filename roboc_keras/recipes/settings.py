"""The numbers that decide a run."""

import math
from dataclasses import dataclass

from roboc_keras import balls
from roboc_keras.recipes.methods import METHODS

WEIGHTS = ("alpha", "beta")


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """What a recipe sets. A run stored without one of them ran with the default here, so those are fixed."""

    model: str
    relu: bool = False
    """Whether a ResNet has ReLU in place of the paper's PReLU."""
    width: int | None = None
    """The channels in the middle stage of `wide_cnn`, or in the last convolution of `certified_cnn`."""
    pooling: bool = False
    """Whether `wide_cnn` averages its last map, in place of flattening it."""

    alpha: float
    cross_entropy_weight: float = 0.0
    bound_weight: float = 0.0
    natural_share: float = 1.0
    bound_share: float = 1.0
    balance: float = 0.0
    """The power of the classes' sizes that the loss makes up for: 0 ignores them, and 1 evens them out."""

    steps: int
    random_start: bool = True
    noise: float = 0.0
    """The radius, in units of ε, of the noise that moves each image before it is attacked."""
    epsilon_factor: float = 1.0
    """Training defends a ball of this many times ε. Validation keeps to ε itself."""
    ramp: float = 0.0
    """The part of training over which ε grows."""
    warm_start: bool = False
    adaptive: bool = False
    """Whether the inner attack grows when validation shows that the model is evading it."""

    optimizer: str
    muon_for_dense: bool = False
    """Whether Muon moves large dense layers too, and not the convolutions alone."""
    sparse_steps: bool = False
    """Whether Muon moves small weights less than large ones."""
    adam_ratio: float = 0.1
    """The rate of the weights that Muon leaves to Adam, as a part of `learning_rate`."""
    learning_rate: float
    rate_drops: tuple[float, ...] = ()
    """For SGD, the parts of training after which the rate is divided by ten."""
    weight_decay: float
    epochs: int
    batch_size: int = 128
    whole_batches: bool = False
    """Whether each epoch leaves out the few images that would make a short last batch."""
    validations: int | None = None
    """About how many times the run is validated. None is after every epoch."""

    augment: bool = False
    shift: int = 4
    mirror: bool = True
    """With `augment`, images move by up to `shift` pixels, and with `mirror` half of them are mirrored."""


@dataclass(frozen=True, kw_only=True)
class Settings(Hyperparameters):
    """All that decides the result of a run. `config.json` stores it; docs/training.md explains it."""

    dataset: str
    data_dir: str | None = None
    image_size: tuple[int, int] | int | None = None
    max_value: float | None = None
    train_examples: int | None = None
    split_version: int = 2
    """1 holds back test images by file name and validation images at random; 2 by content and by class."""
    seed: int = 0

    recipe: str
    method: str
    preprocess: str | tuple[float, float] | None = None
    """The input range of a user's model, as for `rk.adapt`."""
    scale: float = 10.0
    beta: float = 0.0

    norm: str
    epsilon: float
    step_size: float

    minutes: float | None = None
    total_steps: int | None = None
    """Ends training within its last epoch. A run settles `minutes` into this when it starts."""

    def __post_init__(self) -> None:
        counts = ("epochs", "batch_size", "steps", "train_examples", "total_steps", "validations", "width")
        for name in (*counts, "learning_rate", "scale", "minutes", "epsilon_factor", "adam_ratio"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"`{name}` must be above 0, but is {value}.")

    @property
    def ball(self) -> balls.Ball:
        """The threat."""
        return balls.named(self.norm, self.epsilon)

    @property
    def training_epsilon(self) -> float:
        return self.epsilon_factor * self.epsilon

    @property
    def weights(self) -> dict[str, float]:
        """Whichever of `alpha` and `beta` the method has."""
        return {name: getattr(self, name) for name in WEIGHTS if METHODS[self.method].takes(name)}
