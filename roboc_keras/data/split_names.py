"""Reading a split from the name of a folder, a table or an array, however people spell it."""

import re
import unicodedata
from collections.abc import Collection
from typing import NamedTuple

from roboc_keras.data.names import listed

_USUAL = {
    "train": "train training",
    "validation": "val valid validation",
    "test": "test testing",
}
_OTHER = {
    "train": "trn entrainement apprentissage entrenamiento treino treinamento 训练 训练集",
    "validation": "validate validating dev validierung validacion validacao 验证 验证集",
    "test": "tst tests prueba pruebas teste 测试 测试集",
    "either": "eval evaluation holdout heldout",
}
_SPLIT_OF = {
    word: split for table in (_USUAL, _OTHER) for split, words in table.items() for word in words.split()
}
_USUAL_WORDS = frozenset(" ".join(_USUAL.values()).split())
_FILLER = "set|sets|data|dataset|daten|split|image|images|img|imgs|photos|pics|files|dir|folder|samples|part"
_SPLIT_WORD = re.compile(f"({'|'.join(_SPLIT_OF)})(?:{_FILLER})?")


class SplitName(NamedTuple):
    """`rest` holds the other words, such as "seg" in `seg_train`. A plain name is a usual one with none."""

    split: str
    rest: tuple[str, ...]
    is_plain: bool


def words(name: str) -> list[str]:
    """Lower-case words without accents, digits or separators; `trainSet` is two."""
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", bare).casefold())


def is_filler(word: str) -> bool:
    return re.fullmatch(_FILLER, word) is not None


def parsed(name: str) -> SplitName | None:
    """The split that `name` stands for, or None unless it names exactly one."""
    matches = {word: _SPLIT_WORD.fullmatch(word) for word in words(name)}
    split_words = [match[1] for match in matches.values() if match]
    if len({_SPLIT_OF[word] for word in split_words}) != 1:
        return None
    rest = tuple(word for word, match in matches.items() if not match and not is_filler(word))
    return SplitName(_SPLIT_OF[split_words[0]], rest, not rest and split_words[0] in _USUAL_WORDS)


def splits_among(names: Collection[str]) -> dict[str, SplitName]:
    """Those of the sibling `names` that are splits, unlike the classes `bullet_train` and `test_tube`."""
    candidates = {name: meaning for name in names if (meaning := parsed(name))}
    kinds = {meaning.split for meaning in candidates.values()}
    if len(kinds) == len(names):
        return candidates

    def has_partner(meaning: SplitName) -> bool:
        return any(
            other.rest == meaning.rest and other.split != meaning.split for other in candidates.values()
        )

    return {name: meaning for name, meaning in candidates.items() if meaning.is_plain or has_partner(meaning)}


def assigned(candidates: dict[str, SplitName], subject: str) -> dict[str, str]:
    """The name that provides each split. `test` is preferred to `test2`, and `eval` fills what is missing."""
    found: dict[str, str] = {}
    for split in (*_USUAL, "either"):
        names = [name for name, meaning in candidates.items() if meaning.split == split]
        names = [name for name in names if name.lower() in _USUAL_WORDS] or names
        if len(names) > 1:
            raise ValueError(f"{subject} for one split: {listed(names)}. Keep one of them.")
        if names:
            free = [split] if split in _USUAL else [s for s in ("test", "validation") if s not in found]
            found |= dict.fromkeys(free[:1], names[0])
    return {split: found[split] for split in _USUAL if split in found}
