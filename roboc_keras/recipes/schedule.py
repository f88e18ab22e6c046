"""A run's length in steps, and the steps at which it is validated."""

import math
from dataclasses import dataclass

from roboc_keras.recipes.settings import Settings


@dataclass(frozen=True)
class Schedule:
    settings: Settings
    images: int

    @property
    def steps_per_epoch(self) -> int:
        batches = self.images / self.settings.batch_size
        return max(math.floor(batches), 1) if self.settings.whole_batches else math.ceil(batches)

    @property
    def total_steps(self) -> int:
        return self.settings.total_steps or self.steps_per_epoch * self.settings.epochs

    @property
    def validation_interval(self) -> int:
        """In steps: a whole number of epochs, unless an epoch is too long to wait for."""
        if self.settings.validations is None:
            return self.steps_per_epoch
        wanted = self.total_steps / self.settings.validations
        epochs = round(wanted / self.steps_per_epoch)
        long_epochs = self.steps_per_epoch > 1000
        return math.ceil(wanted) if long_epochs and not epochs else max(epochs, 1) * self.steps_per_epoch

    def next_validation(self, last: int) -> int:
        """The step of the validation after the one at step `last`."""
        return min(last + self.validation_interval, self.total_steps)

    def epoch_of(self, step: int) -> int:
        """Counted from 1: the epoch that has made `step` steps in all. It is 0 before the first step."""
        return math.ceil(step / self.steps_per_epoch)

    def examples_after(self, step: int) -> int:
        epochs, steps = divmod(step, self.steps_per_epoch)
        batch_size = self.settings.batch_size
        return epochs * min(self.steps_per_epoch * batch_size, self.images) + steps * batch_size
