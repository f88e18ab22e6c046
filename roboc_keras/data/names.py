"""Matching a dataset's class names to a model's outputs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence


def normalised(name: str) -> str:
    """macOS writes an accent apart from its letter, and other systems join them."""
    return unicodedata.normalize("NFC", name)


def listed(names: Sequence[str], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def positions(
    names: Sequence[str], used: Sequence[int], model_names: Sequence[str] | None, classes: int
) -> list[int]:
    """The model's output for each of the classes `used`, which are indices into the dataset's `names`."""
    if model_names is None:
        if len(names) == classes:
            return list(used)
        # Only where numeric and sorted order agree is it certain which outputs the numbers stand for.
        if _are_outputs(names, classes) and {len(name) for name in names} == {len(str(classes - 1))}:
            return [int(names[index]) for index in used]
        raise ValueError(
            f"The data has {len(names)} classes ({listed(names)}), but the model has {classes} and no names "
            "to match them by. Give the data one folder for each of the model's classes, even if empty."
        )
    if _are_outputs(names, classes) and not any(name.isdecimal() for name in model_names):
        return [int(names[index]) for index in used]
    exact = {normalised(name): output for output, name in enumerate(model_names)}
    spellings = Counter(map(_loosely, model_names))
    loose = {_loosely(name): output for name, output in exact.items() if spellings[_loosely(name)] == 1}
    wanted = [names[index] for index in used]
    outputs = [exact.get(normalised(name), loose.get(_loosely(name), -1)) for name in wanted]
    if unknown := [name for name, output in zip(wanted, outputs, strict=True) if output < 0]:
        raise ValueError(
            f"The model has no class named {listed(unknown)}. Its classes are {listed(model_names)}. "
            "Rename the others or leave them out."
        )
    return outputs


def _are_outputs(names: Sequence[str], classes: int) -> bool:
    return all(name.isdecimal() and int(name) < classes for name in names)


def _loosely(name: str) -> str:
    """A folder cannot be named "T-shirt/top", so case and separators are passed over."""
    return re.sub(r"(?<=\w)[\s_/\\:-]+(?=\w)", " ", normalised(name).casefold().strip())
