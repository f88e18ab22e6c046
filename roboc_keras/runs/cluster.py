"""Agreement between the machines of a run. The chief alone touches the run folder, and tells the others."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf


class Cluster:
    """Every worker must make the same calls in the same order. On one machine they cost nothing."""

    def __init__(self, strategy: tf.distribute.Strategy):
        self.strategy = strategy
        self.is_alone = not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        self.is_chief = self.is_alone or strategy.extended.should_checkpoint

    def by_chief(self, work: Callable[[], bytes | None]) -> bytes:
        """Do `work` on the chief, and give every worker its result or its error."""
        if self.is_alone:
            return work() or b""
        try:
            message = b"+" + (work() or b"") if self.is_chief else b""
        except (ValueError, OSError, ArithmeticError) as error:
            self._gather(b"-" + str(error).encode())
            raise
        message = self._gather(message)
        if message.startswith(b"-"):
            raise ValueError(f"The chief stopped: {message[1:].decode()}")
        return message[1:]

    def any(self, flag: bool) -> bool:
        return flag if self.is_alone else bool(self._gather(b"!" if flag else b""))

    def _gather(self, message: bytes) -> bytes:
        """The first message that is not empty. Collectives move numbers, so it goes as length and words."""
        padded = message.ljust(-(-len(message) // 8) * 8)
        words = np.concatenate([[len(message)], np.frombuffer(padded, np.int64)])
        parts = iter([words])
        sent = self.strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant(next(parts, [0]), tf.int64)
        )
        received = np.trim_zeros(self.strategy.gather(sent, axis=0).numpy(), "f")
        return received[1:].tobytes()[: received[0]] if received.size else b""
