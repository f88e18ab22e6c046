"""One bar for a whole evaluation, with the time that is left."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

_SECONDS_BETWEEN_LINES = 5
"""Where standard error is no terminal, every redrawing of the bar stays in the log."""


class Progress:
    """A context manager for a bar on standard error, which draws nothing unless `shown`.

    Work is counted in passes of one image through the model: a query is one, and a gradient step two. The
    stages so far give the seconds per pass. An evaluation has `parts`, one for each ball, and each is taken
    to last as long as the present one. `final_passes` follow the last.

    Attributes:
        reserved: Gives the seconds that this part will spend besides its passes, as on branching.
    """

    def __init__(
        self,
        shown: bool,
        parts: int = 1,
        final_passes: float = 0,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._shown, self._parts_left, self._final_passes, self._clock = shown, parts, final_passes, clock
        self._part_started = self._drawn_at = clock()
        self._expected = self._timed_passes = self._timed_seconds = 0.0
        self._bar: Any = None
        self.reserved: Callable[[], float] = float

    def __enter__(self) -> Self:
        from tqdm import tqdm

        if self._shown:
            self._bar = tqdm(
                total=1,
                bar_format="{percentage:3.0f}%|{bar:20}| {elapsed}{desc}",
                mininterval=0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LINES,
                miniters=0,
                leave=False,
            )
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def next_part(self) -> None:
        """Call this as each part starts, the first included."""
        self._parts_left -= 1
        self._part_started, self._expected, self.reserved = self._clock(), 0, float

    def expect(self, passes: float) -> None:
        """About so many passes remain in this part, with those of the stage that starts next."""
        self._expected = passes

    def expect_more(self, passes: float) -> None:
        """So many passes, which may be negative, come on top of those that were expected."""
        self._expected = max(self._expected + passes, 0)

    def finish_parts(self) -> None:
        """Only the `final_passes` remain."""
        self.next_part()
        self._expected, self._final_passes = self._final_passes, 0

    def seconds_left(self) -> float | None:
        """None until some work has been timed."""
        if not self._timed_passes and (self._expected or not self.reserved()):
            return None
        rate = self._timed_seconds / (self._timed_passes or 1)
        in_part = rate * self._expected + self.reserved()
        whole_part = self._clock() - self._part_started + in_part
        return in_part + max(self._parts_left, 0) * whole_part + rate * self._final_passes

    @contextlib.contextmanager
    def stage(
        self, name: str, examples: int, passes: float = 0, *, is_reserved: bool = False
    ) -> Iterator[Callable[[int], None]]:
        """Gives a function to call with the number of further examples that the stage has finished.

        `passes` are those for each example, or 0 if the stage does not count its work in them. If its
        time `is_reserved`, its own pace takes the place of that estimate.
        """
        done, last = 0, (started := self._clock())
        self._expected = max(self._expected, examples * passes)

        def advance(count: int) -> None:
            nonlocal done, last
            done, seconds, last = done + count, self._clock() - last, self._clock()
            if count and passes:
                self._timed_passes += count * passes
                self._timed_seconds += seconds
                self._expected = max(self._expected - count * passes, 0)
            if count and is_reserved:
                self.reserved = lambda: (last - started) / done * (examples - done)
            # Bounds stop early where they prove nothing, so they are taken to last as long again at most.
            more = 0 if passes or is_reserved or not done else (last - started) * min(examples / done - 1, 1)
            self._draw(f"{name} {done:,}/{examples:,}", more, is_new=not done)

        if is_reserved:
            self._expected = 0
        if examples:
            advance(0)
        yield advance

    def _draw(self, activity: str, more_seconds: float, is_new: bool) -> None:
        if self._bar is None:
            return
        share, estimate = self._bar.n, ""
        if (left := self.seconds_left()) is not None:
            left += more_seconds
            estimate = f", about {self._bar.format_interval(left)} left"
            # The rest of the bar stands for the time left, so more work slows it down and never sets it back.
            step = (now := self._clock()) - self._drawn_at
            share = min(share + (1 - share) * step / ((step + left) or 1), 0.99)
            self._drawn_at = now
        self._bar.set_description_str(f"{estimate}: {activity}", refresh=is_new and sys.stderr.isatty())
        self._bar.update(share - self._bar.n)
