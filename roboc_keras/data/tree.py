"""The visible folders and files of a user's folder or zip archive, behind one interface."""

import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from roboc_keras.data.cache import stamp
from roboc_keras.data.images import SUFFIXES, Encoded
from roboc_keras.data.names import normalised
from roboc_keras.files import digest

MAX_EXPANSION = 1100  # Deflate cannot compress by more than 1,032 to 1.
MAX_DEPTH = 100
TABLE_SUFFIXES = (".csv", ".tsv")
_SYSTEM_NAMES = frozenset(
    {
        *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "@eadir"),
        *("icon\r", "lost+found"),
    }
)


class Folder(ABC):
    """`folders` maps names to subfolders in sorted order, and `files` holds whole paths."""

    path: Path
    is_link = False

    @property
    @abstractmethod
    def folders(self) -> dict[str, Folder]: ...

    @property
    @abstractmethod
    def files(self) -> list[str]: ...

    @abstractmethod
    def image(self, path: str) -> Encoded: ...

    @abstractmethod
    def open(self, path: str) -> IO[bytes]: ...

    @abstractmethod
    def state(self, paths: Iterable[str]) -> str:
        """Changes when one of these files does."""

    @abstractmethod
    def find(self, relative: str) -> str | None:
        """The whole path of the file at `relative`, if there is one."""

    @property
    def tables(self) -> list[str]:
        return sorted(file for file in self.files if file.lower().endswith(TABLE_SUFFIXES))

    @property
    def holds_images(self) -> bool:
        return any(map(is_image, self.files))

    def walk(self, visited: set[Path]) -> list[str]:
        """The files at any depth. Links are followed, but into no folder that was `visited`."""
        if (target := self.path.resolve()) in visited:
            return []
        visited.add(target)
        return self.files + [file for folder in self.folders.values() for file in folder.walk(visited)]


class DiskFolder(Folder):
    def __init__(self, path: Path, is_link: bool = False) -> None:
        self.path, self.is_link = path, is_link

    @property
    def folders(self) -> dict[str, Folder]:
        return self._entries[0]

    @property
    def files(self) -> list[str]:
        return self._entries[1]

    def image(self, path: str) -> Encoded:
        return Encoded(path)

    def open(self, path: str) -> IO[bytes]:
        return Path(path).open("rb")

    def state(self, paths: Iterable[str]) -> str:
        return digest((path, stamp(path)) for path in paths)

    def find(self, relative: str) -> str | None:
        path = os.path.normpath(self.path / relative)
        return path if os.path.isfile(path) else None  # noqa: PTH113 - False, too, for an impossible name.

    @cached_property
    def _entries(self) -> tuple[dict[str, Folder], list[str]]:
        folders: dict[str, Folder] = {}
        files = []
        with os.scandir(self.path) as entries:
            for entry in (entry for entry in entries if _is_visible(entry.name)):
                if entry.is_dir():
                    if (name := normalised(entry.name)) in folders:
                        raise ValueError(
                            f"{self.path} has two folders whose names differ only in encoding. Merge them."
                        )
                    folders[name] = DiskFolder(Path(entry.path), entry.is_symlink())
                elif entry.is_file() or entry.is_symlink():  # A broken link is kept, to be reported by name.
                    files.append(entry.path)
        return dict(sorted(folders.items())), files


class ZipFolder(Folder):
    """Members are read in place and never unpacked, so the paths inside an archive write nothing."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo]) -> None:
        self.path, self._archive, self._members = path, archive, members
        self._folders: dict[str, ZipFolder] = {}
        self._files: list[str] = []

    @classmethod
    def of(cls, path: Path) -> ZipFolder:
        root = cls(path, opened_zip(path), {})
        for member in root._archive.infolist():
            *parents, name = parts = _member_name(member).replace("\\", "/").split("/")
            if all(_is_visible(part) for part in parts if part not in ("", ".")):
                folder = root
                for parent in (normalised(parent) for parent in parents if parent not in ("", ".")):
                    if parent not in folder._folders:
                        folder._folders[parent] = cls(folder.path / parent, root._archive, root._members)
                    folder = folder._folders[parent]
                if name and (file := f"{folder.path}{os.sep}{name}") not in root._members:
                    folder._files.append(file)
                    root._members[file] = member
        return root

    @cached_property
    def folders(self) -> dict[str, Folder]:
        return dict(sorted(self._folders.items()))

    @property
    def files(self) -> list[str]:
        return self._files

    def image(self, path: str) -> Encoded:
        return Encoded(path, member=(self._archive, self._members[path]))

    def open(self, path: str) -> IO[bytes]:
        return self._archive.open(self._members[path])

    def state(self, paths: Iterable[str]) -> str:
        return digest((path, self._members[path].CRC, self._members[path].file_size) for path in paths)

    def find(self, relative: str) -> str | None:
        return path if (path := os.path.normpath(self.path / relative)) in self._members else None


def opened_zip(path: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise ValueError(f"{path} is damaged, cut short, or not a {path.suffix} file ({error}).") from error
    members = archive.infolist()
    if (claimed := sum(member.file_size for member in members)) > MAX_EXPANSION * path.stat().st_size:
        raise ValueError(
            f"{path} claims {claimed:,} bytes, over the limit of {MAX_EXPANSION:,} times its size."
        )
    if any(member.filename.count("/") + member.filename.count("\\") > MAX_DEPTH for member in members):
        raise ValueError(f"{path} is over the limit of {MAX_DEPTH} levels of folders.")
    return archive


def is_image(path: str) -> bool:
    return path[path.rfind(".") :].lower() in SUFFIXES


def _is_visible(name: str) -> bool:
    return name[0] != "." and name.lower() not in _SYSTEM_NAMES


def _member_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without the flag that says so, and `zipfile` then reads it as code page 437."""
    if not member.flag_bits & 0x800:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename
