"""Matching a dataset's class names to a model's outputs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence


def normalised(name: str) -> str:
    """`name` in Unicode's composed form, since macOS stores an accent apart from its letter.

    Bytes that are not UTF-8, which Python carries as surrogates, are read as Latin-1.
    """
    if not name.isascii():
        name = re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), name)
    return unicodedata.normalize("NFC", name)


def in_order(names: Collection[str]) -> list[str]:
    """Sorted as numbers if they all are, else as text."""
    return sorted(sorted(names), key=int) if _are_numbers(names) else sorted(names)


def listed(names: Sequence[str], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def positions(
    names: Sequence[str], used: Sequence[int], model_names: Sequence[str] | None, classes: int
) -> list[int]:
    """The model's output for each of the classes `used`, which are indices into the dataset's `names`."""
    if model_names is None:
        return _unnamed_positions(names, used, classes)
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


def outputs_of_labels(
    subject: str, labels: Sequence[int], model_names: Sequence[str] | None, classes: int
) -> list[int]:
    """The model's output for each of the integer `labels`, which come without names."""
    if model_names and _are_numbers(model_names):
        return positions([str(label) for label in labels], range(len(labels)), model_names, classes)
    if max(labels) >= classes:
        raise ValueError(
            f"{subject} has labels up to {max(labels)}, but the model has {classes} classes. Number the "
            f"labels like its outputs, from 0 to {classes - 1}."
        )
    return list(labels)


def _unnamed_positions(names: Sequence[str], used: Sequence[int], classes: int) -> list[int]:
    if _are_outputs(names, classes):
        return [int(names[index]) for index in used]
    remedy = (
        f"Name each class after its output, 0 to {classes - 1}, or give the model's own names: "
        "with --class_names, or in Python to `matched_to`."
    )
    if len(names) != classes:
        raise ValueError(
            f"The data has {len(names)} classes ({listed(names)}), but the model has {classes} and no names "
            f"to match them by. Give the data one folder for each class of the model, even if empty. {remedy}"
        )
    if _are_numbers(names) and sorted(names) != in_order(names):
        raise ValueError(
            f"The model has no class names, and its outputs may follow {listed(names)} sorted as numbers or "
            f"as text. {remedy}"
        )
    return list(used)


def _are_numbers(names: Collection[str]) -> bool:
    """Whether each name is a different whole number."""
    numbers = {int(name) for name in names if name.isdecimal() and len(name) < 20}
    return len(numbers) == len(names)


def _are_outputs(names: Sequence[str], classes: int) -> bool:
    return _are_numbers(names) and all(int(name) < classes for name in names)


def _loosely(name: str) -> str:
    """`name` without case, separators and leading zeros, since no folder can be named "T-shirt/top"."""
    if name.isdecimal():
        return name.lstrip("0")
    return re.sub(r"(?<=\w)[\s_/\\:-]+(?=\w)", " ", normalised(name).casefold().strip())
