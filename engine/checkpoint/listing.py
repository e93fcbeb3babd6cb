"""Lists the files of a folder or of a commit on the Hub, so that those in use can be selected."""

import abc
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from continuo.configs.files import read_json


class Listing(abc.ABC):
    """A set of file names, which are relative and have forward slashes."""

    def __init__(self, title: str) -> None:
        self.title = title  # for messages

    @abc.abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abc.abstractmethod
    def _glob(self, pattern: str) -> list[str]: ...

    @abc.abstractmethod
    def path_of(self, name: str) -> Path:
        """Returns a file's local path, and downloads it first if need be."""

    def may_lack(self, name: str) -> bool:
        """Tells whether the model could have this file, though it is not listed."""
        return False

    def glob(self, *patterns: str) -> list[str]:
        """Returns the sorted matches, less hidden files such as macOS leaves. A star does not match a slash."""
        names = {name for pattern in patterns for name in self._glob(pattern)}
        return sorted(name for name in names if not PurePosixPath(name).name.startswith("."))

    def read_json(self, name: str, kind: type = dict) -> Any:
        return read_json(self.path_of(name), kind)


class FolderListing(Listing):
    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        """Counts a broken link too, so that it causes an error and is not taken for a file that the model lacks."""
        path = self._folder / name
        return path.is_file() or (path.is_symlink() and not path.exists())

    def _glob(self, pattern: str) -> list[str]:
        is_literal = not set(pattern) & set("*?[")
        found = [self._folder / pattern] if is_literal else self._folder.glob(pattern)
        names = [path.relative_to(self._folder).as_posix() for path in found]
        return [name for name in names if name in self]

    def path_of(self, name: str) -> Path:
        return self._folder / name


class NamesListing(Listing):
    """A listing from a known list of names, such as the Hub gives."""

    def __init__(self, title: str, names: list[str], path_of: Callable[[str], Path]) -> None:
        super().__init__(title)
        self._names = set(names)
        self._path_of = path_of

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def _glob(self, pattern: str) -> list[str]:
        return [name for name in self._names if PurePosixPath("/", name).match(f"/{pattern}")]

    def path_of(self, name: str) -> Path:
        return self._path_of(name)


Selector = Callable[[Listing], list[str]]
Check = Callable[["Found"], object]  # gets a model's small files, and raises to refuse the model


class Selection(NamedTuple):
    """Selects the files in use. Each part raises `BadInputError` if it can tell that one is missing."""

    description: Selector  # configs, tokenizer files and the like
    weights: Selector = lambda listing: []


class Found(NamedTuple):
    """A local folder, and the names of the selected files in it."""

    folder: Path
    names: list[str]
    listing: Listing
    repo: str = ""  # if the folder is a snapshot from the Hub


def read_optional_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, or returns an empty one if there is no such file."""
    return read_json(path) if path.is_file() else {}
