"""What the user sees while the stages run."""

import contextlib
from collections.abc import Callable, Iterator


class Progress:
    """A bar on standard error for each stage, or nothing unless `shown`."""

    def __init__(self, shown: bool) -> None:
        self.shown = shown

    @contextlib.contextmanager
    def stage(self, name: str, examples: int) -> Iterator[Callable[[int], object]]:
        """Gives a function to call with the number of further examples that the stage has finished."""
        from tqdm import tqdm

        hidden = not (self.shown and examples)
        with tqdm(desc=name, total=examples, unit=" images", disable=hidden, leave=False) as bar:
            yield bar.update
