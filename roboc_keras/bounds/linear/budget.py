"""What one example may cost."""

import math
import time

from roboc_keras.bounds import parallel


class Budget:
    """A limit on work, which gives the same result on every machine, or on seconds."""

    def __init__(self, work: float = math.inf, seconds: float = math.inf) -> None:
        self.work = work
        """What is left, counted as in `graph.ELEMENT_WORK`."""
        self._deadline = time.perf_counter() + seconds

    def spend(self, work: float) -> None:
        self.work -= work
        parallel.stop_if_abandoned()

    @property
    def seconds(self) -> float:
        return self._deadline - time.perf_counter()

    @property
    def spent(self) -> bool:
        return self.work <= 0 or self.seconds <= 0
