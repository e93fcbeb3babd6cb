"""Lays pinned files out as folders for a loader, and then checks that it read the pinned contents."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from continuo.configs.errors import BadInputError
from continuo.configs.pins import PinnedFile, PinnedFolder, Stamp
from continuo.engine.checkpoint import hub
from continuo.engine.pinning.digests import digest_of_file, stamp_of

Result = TypeVar("Result")

_ATTEMPTS = 3
_default_parent: Path | None = None


def keep_views_in(folder: Path) -> None:
    """For a child process, whose parent removes that folder even if the child is killed."""
    global _default_parent
    _default_parent = folder
    with contextlib.suppress(OSError):
        folder.mkdir()


class View:
    """A private folder of copies and links, for one load."""

    def __init__(self, parent: Path | None) -> None:
        self._root = _new_folder(parent or _default_parent)
        self._origins: dict[Path, Path] = {}
        self._stamps: dict[Path, Stamp | None] = {}
        self._private_links: list[Path] = []  # their stamps change when a cleaner takes a name, which does no harm
        self._unchecked: list[tuple[Path, PinnedFolder, PinnedFile]] = []

    def add(self, pinned: PinnedFolder) -> Path:
        """Returns a folder that holds just these files."""
        folder, loss = self.add_what_is_left(pinned)
        if loss:
            raise BadInputError(loss)
        return folder

    def add_what_is_left(self, pinned: PinnedFolder) -> tuple[Path, str | None]:
        """Like `add`, but a file whose contents are gone is shown as it is now. The text says which."""
        origin = Path(os.fsdecode(pinned.origin))
        folder = self._root / str(len(self._origins)) / (origin.name or "root")
        folder.mkdir(parents=True)
        self._origins[folder] = origin
        loss = None
        for file in pinned.files:
            path = folder / os.fsdecode(file.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if file.content is not None:
                path.write_bytes(file.content)
            elif source := _source_of(pinned, file):
                path.symlink_to(source)
                if file.is_private and source == Path(file.handle):
                    self._private_links.append(path)
                    continue
                self._unchecked.append((path, pinned, file))
            else:
                path.symlink_to(origin / os.fsdecode(file.name))
                loss = _loss_of(pinned, file)
            self._stamps[path] = stamp_of(path)
        return folder, loss

    def watch(self, pinned: PinnedFolder) -> Path:
        """Returns the files' own folder, for a loader that reads them there."""
        origin = Path(os.fsdecode(pinned.origin))
        for file in pinned.files:
            path = origin / os.fsdecode(file.name)
            self._stamps[path] = stamp_of(path)
            self._unchecked.append((path, pinned, file))
        return origin

    def disturbed_file(self) -> str | None:
        """One that was touched since it was added. A loader may then have read anything, whatever it holds now."""
        disturbed = [path for path, before in self._stamps.items() if stamp_of(path) != before]
        disturbed += [path for path in self._private_links if not stamp_of(path)]
        return self.with_origins(str(disturbed[0])) if disturbed else None

    def check_contents(self) -> None:
        for path, pinned, file in self._unchecked:
            if not _holds(path, file):
                raise BadInputError(_loss_of(pinned, file))

    def with_origins(self, text: str) -> str:
        """Names the folders as their user knows them."""
        for folder, origin in self._origins.items():
            text = text.replace(str(folder), str(origin))
        return text

    def remove(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)


def read_pinned(
    load: Callable[[View], Result], *, parent: Path | None = None, may_repeat: bool = True, keeps_view: bool = False
) -> Result:
    """Returns what `load` makes of the folders that it adds to the view, if it read only their pinned contents."""
    for _ in range(_ATTEMPTS if may_repeat else 1):
        view = View(parent)
        with contextlib.ExitStack() as stack:
            stack.callback(view.remove)
            try:
                result = load(view)
            except Exception as error:
                if disturbed := view.disturbed_file():
                    continue
                view.check_contents()
                error.args = tuple(view.with_origins(part) if isinstance(part, str) else part for part in error.args)
                raise
            if not (disturbed := view.disturbed_file()):
                view.check_contents()
                if keeps_view:
                    stack.pop_all()
                return result
            del result  # or the next attempt would need room for two models
    raise BadInputError(f"{disturbed} changed while it was being loaded")


def _source_of(pinned: PinnedFolder, file: PinnedFile) -> Path | None:
    """Where a file's pinned contents seem to be. Stamps only spare a digest before the load, never the one after."""
    handle, origin = Path(file.handle), Path(os.fsdecode(pinned.origin))
    now, then = stamp_of(handle), file.handle_stamp
    if now and then and now.inode == then.inode:  # on another machine, the handle is nothing or another's
        is_untouched = now[:3] == then[:3] if file.is_private else now == then
        if is_untouched or _holds(handle, file):
            return handle
    name = os.fsdecode(file.name)
    if _holds(origin / name, file):
        return origin / name
    if pinned.repo and _holds(fetched := hub.download_file(pinned.repo, origin.name, name), file):
        return fetched
    return None


def _holds(path: Path, file: PinnedFile) -> bool:
    try:
        with path.open("rb") as opened:
            is_as_long = os.fstat(opened.fileno()).st_size == file.stamp.size
            return is_as_long and digest_of_file(opened.fileno()) == file.digest
    except OSError:
        return False


def _loss_of(pinned: PinnedFolder, file: PinnedFile) -> str:
    path = Path(os.fsdecode(pinned.origin), os.fsdecode(file.name))
    if not stamp_of(path):
        return f"there is no file {path} where the worker runs"
    return f"the weights in {path} have changed since they were loaded, and the old ones are gone"


def _new_folder(parent: Path | None) -> Path:
    """A cleaner may have removed the parent, or even the temporary folder."""
    with contextlib.suppress(OSError):
        if parent and parent.lstat().st_uid == os.geteuid():
            return Path(tempfile.mkdtemp(prefix="files-", dir=parent))
    Path(tempfile.gettempdir()).mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="continuo-files-"))
