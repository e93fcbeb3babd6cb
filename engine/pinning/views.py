"""Presents pinned files to a loader as ordinary folders, and then checks that it read the pinned contents."""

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
    """Sets where a child process makes its views. Its parent removes that folder, even if the child is killed."""
    global _default_parent
    _default_parent = folder
    with contextlib.suppress(OSError):
        folder.mkdir()


class View:
    """A private folder of copies and links, for one load."""

    def __init__(self, parent: Path | None) -> None:
        self._root = _new_folder(parent or _default_parent)
        self._origins: dict[Path, Path] = {}  # the user's folder, for each folder in the view
        self._stamps: dict[Path, Stamp | None] = {}  # from when each file was added
        # Links to files that only the engine writes. Their stamps change harmlessly if a /tmp cleaner unlinks them.
        self._private_links: list[Path] = []
        self._to_verify: list[tuple[Path, PinnedFolder, PinnedFile]] = []  # files that others can write to

    def add(self, pinned: PinnedFolder) -> Path:
        """Returns a folder that holds just these files."""
        folder, loss_message = self.add_allowing_loss(pinned)
        if loss_message:
            raise BadInputError(loss_message)
        return folder

    def add_allowing_loss(self, pinned: PinnedFolder) -> tuple[Path, str | None]:
        """Adds a folder as `add` does. If pinned contents are gone, it links the current file and returns a message."""
        origin = Path(os.fsdecode(pinned.origin))
        folder = self._root / str(len(self._origins)) / (origin.name or "root")
        folder.mkdir(parents=True)
        self._origins[folder] = origin
        loss_message = None
        for file in pinned.files:
            path = folder / os.fsdecode(file.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if file.content is not None:
                path.write_bytes(file.content)
            elif source := _find_contents(pinned, file):
                path.symlink_to(source)
                if file.is_private and source == Path(file.handle):
                    self._private_links.append(path)
                    continue
                self._to_verify.append((path, pinned, file))
            else:
                path.symlink_to(origin / os.fsdecode(file.name))
                loss_message = _describe_loss(pinned, file)
            self._stamps[path] = stamp_of(path)
        return folder, loss_message

    def add_in_place(self, pinned: PinnedFolder) -> Path:
        """Returns the original folder, for a loader that must read the files there. They are checked all the same."""
        origin = Path(os.fsdecode(pinned.origin))
        for file in pinned.files:
            path = origin / os.fsdecode(file.name)
            self._stamps[path] = stamp_of(path)
            self._to_verify.append((path, pinned, file))
        return origin

    def touched_file(self) -> str | None:
        """Returns a file that was touched since it was added. The loader may have read anything from such a file."""
        touched = [path for path, before in self._stamps.items() if stamp_of(path) != before]
        touched += [path for path in self._private_links if not stamp_of(path)]
        return self.with_origins(str(touched[0])) if touched else None

    def check_contents(self) -> None:
        """Raises `BadInputError` unless each file that others can write to still has its pinned digest."""
        for path, pinned, file in self._to_verify:
            if not _has_contents(path, file):
                raise BadInputError(_describe_loss(pinned, file))

    def with_origins(self, text: str) -> str:
        """Replaces the view's folders in a message with the paths that the user gave."""
        for folder, origin in self._origins.items():
            text = text.replace(str(folder), str(origin))
        return text

    def remove(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)


def read_pinned(
    load: Callable[[View], Result], *, parent: Path | None = None, may_repeat: bool = True, keeps_view: bool = False
) -> Result:
    """Calls `load` with a new view, and returns its result if it read only pinned contents.

    If a file was touched meanwhile, `load` is called again, unless `may_repeat` is false. With `keeps_view`, the
    folders stay after a successful load.
    """
    for _ in range(_ATTEMPTS if may_repeat else 1):
        view = View(parent)
        with contextlib.ExitStack() as stack:
            stack.callback(view.remove)
            try:
                result = load(view)
            except Exception as error:
                touched = view.touched_file()
                if touched:
                    continue
                view.check_contents()  # changed contents would be the real cause
                error.args = tuple(view.with_origins(part) if isinstance(part, str) else part for part in error.args)
                raise
            touched = view.touched_file()
            if not touched:
                view.check_contents()
                if keeps_view:
                    stack.pop_all()
                return result
            del result  # or the next attempt would need room for two models
    raise BadInputError(f"{touched} changed while it was being loaded")


def _find_contents(pinned: PinnedFolder, file: PinnedFile) -> Path | None:
    """Returns a path that seems to have a file's pinned contents: its handle, its origin, or a fresh download.

    Stamps only save a digest before the load, never the one after it.
    """
    handle = Path(file.handle)
    now = stamp_of(handle)
    then = file.handle_stamp
    if now and then and now.inode == then.inode:  # on another machine, the handle is missing or is another file
        # Unlinking a private file changes its ctime, but not its contents.
        is_untouched = now._replace(changed_ns=then.changed_ns) == then if file.is_private else now == then
        if is_untouched or _has_contents(handle, file):
            return handle
    origin = Path(os.fsdecode(pinned.origin))
    name = os.fsdecode(file.name)
    if _has_contents(origin / name, file):
        return origin / name
    if pinned.repo:
        downloaded = hub.download_file(pinned.repo, origin.name, name)
        if _has_contents(downloaded, file):
            return downloaded
    return None


def _has_contents(path: Path, file: PinnedFile) -> bool:
    try:
        with path.open("rb") as opened:
            has_same_size = os.fstat(opened.fileno()).st_size == file.stamp.size
            return has_same_size and digest_of_file(opened.fileno()) == file.digest
    except OSError:
        return False


def _describe_loss(pinned: PinnedFolder, file: PinnedFile) -> str:
    path = Path(os.fsdecode(pinned.origin), os.fsdecode(file.name))
    if not stamp_of(path):
        return f"there is no file {path} where the worker runs"
    return f"the weights in {path} have changed since they were loaded, and the old ones are gone"


def _new_folder(parent: Path | None) -> Path:
    """Makes a private folder. A /tmp cleaner may have removed `parent`, or even the temporary folder itself."""
    with contextlib.suppress(OSError):
        if parent and parent.lstat().st_uid == os.geteuid():
            return Path(tempfile.mkdtemp(prefix="files-", dir=parent))
    Path(tempfile.gettempdir()).mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="continuo-files-"))
