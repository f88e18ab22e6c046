"""From a stored source to a dataset: which images train, which may be tested, and at what scale."""

import itertools
import os
import unicodedata
import warnings
import zlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from roboc_keras.data.dataset import SPLITS, Dataset, Split
from roboc_keras.data.depth import inferred_white
from roboc_keras.data.pools import UNSPLIT, Pool, Source
from roboc_keras.data.shapes import Request
from roboc_keras.data.sketch import Part, Sketch
from roboc_keras.data.tree import TABLE_SUFFIXES

HELD_BACK = "held-back tenth"
_ONE_IN = 10


@dataclass(frozen=True)
class Options:
    """The arguments of `load`. `trained_here` is `trained_on=True`, and `past` the sketch given there."""

    request: Request
    splits: Collection[str]
    trained_here: bool
    past: Sketch
    hold_back: str
    max_value: float | None

    @property
    def legacy(self) -> bool:
        """Whether to load as for a run without a sketch, with that run's class order, labels and scale."""
        return self.hold_back == "name"


def select(source: Source, options: Options) -> Dataset:
    """Load the wanted splits. `chosen` marks, for each, the images of its pool that belong to it."""
    stored = _stored_splits(source, options)
    pools = {split: source.pools[name]() for split, name in stored.items()}
    chosen = {split: np.ones(len(pool.labels), bool) for split, pool in pools.items()}
    test_source, held_back = stored.get("test", "test"), None
    if UNSPLIT in source.pools and ("train" in pools or options.trained_here):
        tenth = _tenth(source.pools[UNSPLIT](), options.hold_back)
        chosen = {split: tenth if split == "test" else ~tenth for split in pools}
        test_source, held_back = HELD_BACK, int(tenth.sum())
    if "test" in pools and options.past.parts:
        chosen["test"], test_source = _unseen(source, stored["test"], chosen["test"], test_source, options)
    chosen = {split: mask for split, mask in chosen.items() if mask.any()}
    if not chosen or ("train" in pools and "train" not in chosen):
        raise ValueError(f"{source.name} has too few different images to hold a tenth back for testing.")

    # The same split decides the default shape, whichever splits are asked for.
    leading = next(source.pools[name] for name in (*SPLITS, UNSPLIT) if name in source.pools)
    shape = options.request.shape(lambda: leading().natural_shape())
    whites = {split: _white(source, pools[split], options) for split in chosen}
    found = {split: pools[split].load(shape, whites[split], split, mask) for split, mask in chosen.items()}
    if "test" in found:
        files = _relative_paths(source, pools["test"], chosen["test"])
        found["test"] = replace(found["test"], files=files, rows=np.flatnonzero(chosen["test"]))

    sketch = None
    if "train" in found:
        rule = None if held_back is None else options.hold_back
        seen = [Part.of(name, rule, pools[name].keys[chosen[name]]) for name in found if name != "test"]
        sketch = Sketch((*options.past.parts, *seen), whites["train"]).to_json()
        if "test" in found and held_back is None and not source.named:
            _warn_of_copies(source.name, found["test"], _copies(source, pools["test"], chosen["test"]))
    beside_train = "test" in found and "train" in source.pools and stored["test"] != "train"
    return Dataset(
        source.name,
        found.get("train"),
        found.get("validation"),
        found.get("test"),
        source.classes,
        tuple(source.class_names) if source.class_names else None,
        sketch=sketch,
        test_source=test_source,
        named=source.named,
        labels_are_outputs=source.labels_are_outputs,
        max_value=next(iter(whites.values())),
        held_back=held_back,
        can_be_tested=source.named or (held_back != 0 and set(source.pools) != {"train"}),
        _find_copies=partial(_copies, source, pools["test"], chosen["test"]) if beside_train else None,
    )


def _stored_splits(source: Source, options: Options) -> dict[str, str]:
    """For each wanted split that is available, the name of the stored split that provides it."""
    wanted = options.splits
    if UNSPLIT in source.pools:
        found = {split: UNSPLIT for split in ("train", "test") if split in wanted}
    else:
        found = {split: split for split in SPLITS if split in wanted and split in source.pools}
    if "test" in wanted and "test" not in found:
        if "validation" in source.pools and "validation" not in wanted:
            found["test"] = "validation"
        elif not found and "train" in source.pools and options.past.parts:
            recognised = options.past.recognising("train", source.pools["train"]().keys)
            found = {"test": "train"} if any(part.held_back for part in recognised) else {}
    if not found:
        available = ", ".join(source.pools).replace(UNSPLIT, "images without splits") or "unlabelled data"
        raise ValueError(f"{source.name} has no {' or '.join(wanted)} split, only {available}.")
    return found


def _relative_paths(source: Source, pool: Pool, chosen: np.ndarray) -> list[str] | None:
    if pool.paths is None:
        return None
    root = source.name.rpartition(os.sep)[0] if source.name.lower().endswith(TABLE_SUFFIXES) else source.name
    paths = itertools.compress(pool.paths, chosen)
    return [path.removeprefix(root + os.sep).replace(os.sep, "/") for path in paths]


def _tenth(pool: Pool, rule: str) -> np.ndarray:
    """A mask of the tenth that is held back for testing.

    It goes by each image's own hash, so adding or removing other images never moves one in or out.
    """
    if rule == "name" and pool.paths is not None:
        names = (unicodedata.normalize("NFC", path.rpartition(os.sep)[2]) for path in pool.paths)
        return np.array([zlib.crc32(name.encode(errors="replace")) % _ONE_IN == 0 for name in names])
    return pool.keys % np.uint64(_ONE_IN) == 0


def _unseen(
    source: Source, stored: str, chosen: np.ndarray, test_source: str, options: Options
) -> tuple[np.ndarray, str]:
    """Those of the `chosen` images that did not train the model, and their `Dataset.test_source`."""
    pool, past = source.pools[stored](), options.past
    for part in past.recognising("train", pool.keys[chosen]):
        if part.held_back:
            chosen, test_source = chosen & _tenth(pool, part.held_back), HELD_BACK
    suspects = pool.keys[chosen]
    if past.recognising("train", suspects):
        # Exact copies of this data's own training images are no reason to refuse: the report counts them.
        if "train" in source.pools and stored != "train":
            suspects = suspects[~_copies(source, pool, chosen)]
        if past.recognising("train", suspects):
            raise ValueError(
                f"The model was trained on images in {source.name}, so its score there would mean nothing. "
                "Give images that it has not seen, such as the folder that holds both train/ and test/."
            )
    return chosen, "validation" if past.recognising("validation", suspects) else test_source


def _copies(source: Source, pool: Pool, chosen: np.ndarray) -> np.ndarray:
    """For each of the `chosen` images, whether the training split holds it too."""
    return np.isin(pool.keys[chosen], source.pools["train"]().keys)


def _warn_of_copies(name: str, test: Split, copies: np.ndarray) -> None:
    rows = np.flatnonzero(copies)
    # Blank images are alike without being copied.
    if any(np.ptp(test.images[row], axis=(0, 1)).any() for row in rows):
        warnings.warn(
            f"{len(rows):,} of the {len(test):,} test images of {name} are copies of training images.",
            stacklevel=1,
        )


def _white(source: Source, pool: Pool, options: Options) -> float | None:
    """The stored value that becomes 1, or None for 8-bit images and floats in [0, 1]."""
    if options.max_value:
        return options.max_value
    known = options.past.max_value
    if (
        known
        and not source.named
        and (known < 255 or not pool.has_usual_range)
        and pool.peak.fits_under(known)
    ):
        return known
    if pool.has_usual_range or pool.peak.value == 0:
        return None
    if options.legacy and not pool.peak.is_float:
        return pool.NOMINAL_WHITE
    # One scale serves every split, though the brightest pixel may lie in only one of them.
    others = (opened() for opened in source.pools.values())
    highest = max(other.peak for other in others if not other.has_usual_range)
    return inferred_white(highest if pool.peak.fits_under(highest.value) else pool.peak, source.name)
