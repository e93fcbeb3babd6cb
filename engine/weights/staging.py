"""Updated weights, as safetensors files that the engine owns.

Each update is written to a folder `version-N`, and is then pinned, so a cleaner that takes the folder loses nothing.
The files last only as long as the engine, so they have no format version.
"""

import contextlib
import fcntl
import itertools
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from continuo.configs.model_files import ModelFiles
from continuo.configs.pins import PinnedFile, PinnedFolder
from continuo.engine.checkpoint.listing import FolderListing
from continuo.engine.checkpoint.selection import ADAPTER_FILES, model_selection
from continuo.engine.pinning.digests import digest_of_files, stamp_of
from continuo.engine.pinning.pins import Pins
from continuo.managers.control_messages import CommandResult

_BUCKET_BYTES = 64 << 20


class Staged:
    """One update: either files of tensors, or a whole checkpoint."""

    def __init__(self, folder: Path, store: "WeightStore") -> None:
        self.folder, self._store = folder, store
        self.buckets: list[str] = []
        self._checkpoint: list[str] = []  # its files' names
        self._pinned: list[PinnedFolder] = []  # each bucket, or the checkpoint
        folder.mkdir()

    def new_bucket(self) -> Path:
        self.buckets.append(f"{len(self.buckets)}.safetensors")
        return self.folder / self.buckets[-1]

    def add_tensors(self, named_tensors: Any) -> None:
        """Each is copied as it comes, so the caller may use its memory again for the next."""
        from safetensors import SafetensorError
        from safetensors.torch import save_file

        for bucket in _in_buckets(named_tensors):
            try:
                save_file(bucket, self.new_bucket())
            except SafetensorError as error:
                raise OSError(str(error)) from None
        if not self.buckets:
            raise ValueError("the update has no tensors")

    def add_checkpoint(self, source: Path, folder_adapter: Sequence[PinnedFile]) -> None:
        """A copy, since the trainer will write over its own. `folder_adapter` lay in the running model's folder."""
        listing, selection = FolderListing(source), model_selection(with_tokenizer=False)
        names = selection.description(listing) + selection.weights(listing)
        adapter = self._store.pins.pin(source, [name for name in names if name in ADAPTER_FILES])
        self._store.pins.release(adapter)
        if digest_of_files(adapter.files) != digest_of_files(folder_adapter):
            raise ValueError(f"{source} and the running model's folder do not hold the same adapter; merge it first")
        self._checkpoint = [name for name in names if name not in ADAPTER_FILES]
        stamps = {name: stamp_of(source / name) for name in self._checkpoint}
        for name, stamp in stamps.items():
            if not stamp:
                raise ValueError(f"the checkpoint in {source} lists {name}, which is not in it")
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, self.folder / name)
        if any(stamp_of(source / name) != stamp for name, stamp in stamps.items()):
            raise ValueError(f"the checkpoint in {source} changed while it was copied; nothing was changed")

    def seal(self) -> None:
        """Once all of it is written."""
        for names in [[bucket] for bucket in self.buckets] or [self._checkpoint]:
            try:
                self._pinned.append(self._store.pins.pin(self.folder, names, is_private=True))
            except ValueError as error:  # no fault of the update's
                raise OSError(str(error)) from None

    @property
    def checksum(self) -> str:
        return digest_of_files(file for pinned in self._pinned for file in pinned.files if file.is_weights)

    def over(self, files: ModelFiles) -> ModelFiles:
        if not self.buckets:
            whole = replace(files, folder=os.fsencode(self.folder), pinned=self._pinned[0], is_random=False)
            return replace(whole, updates=(), pinned_updates=())
        paths = [os.fsencode(self.folder / bucket) for bucket in self.buckets]
        return replace(files, updates=(*files.updates, *paths), pinned_updates=(*files.pinned_updates, *self._pinned))

    def commit(self, files: ModelFiles, check: CommandResult) -> ModelFiles:
        self._store.committed.append(self)
        updated = self.over(files)
        if updated.pinned and not check.needs_folder:
            # All its tensors have been replaced, so the folder may go: made-up ones stand in, and none is asked for.
            updated = replace(updated, is_random=True, pinned=updated.pinned.without_weights())
        return replace(
            updated,
            updates=tuple(updated.updates[index] for index in check.needed),
            pinned_updates=tuple(updated.pinned_updates[index] for index in check.needed),
        )

    def prune_around(self, in_use: list[ModelFiles]) -> None:
        """Removes whatever no worker reads that loads one of these."""
        read = {files.pinned for files in in_use if not files.is_random}
        read |= {pinned for files in in_use for pinned in files.pinned_updates}
        for staged in self._store.committed:
            staged._keep_only(read)
        self._store.committed = [staged for staged in self._store.committed if staged._pinned]

    def discard(self) -> None:
        self._keep_only(set())

    def _keep_only(self, kept: set[PinnedFolder | None]) -> None:
        dropped = [pinned for pinned in self._pinned if pinned not in kept]
        self._pinned = [pinned for pinned in self._pinned if pinned in kept]
        for pinned in dropped:
            self._store.pins.release(pinned)
            for file in pinned.files:
                with contextlib.suppress(OSError):
                    (self.folder / os.fsdecode(file.name)).unlink()
        if not self._pinned:
            shutil.rmtree(self.folder, ignore_errors=True)


class WeightStore:
    """Its folder is made for the first update, and is locked while the engine lives."""

    def __init__(self, parent: str | None) -> None:
        self._parent = Path(parent or tempfile.gettempdir()).expanduser().absolute()
        self._may_make_parent = parent is None or self._parent.is_dir()  # after a cleaner has removed it
        self._prefix = f"continuo-weights-{socket.gethostname()}-"  # a lock may not show on another machine
        self._numbers, self._opening = itertools.count(1), threading.Lock()
        self.folder: Path | None = None
        self.pins = Pins()
        self.committed: list[Staged] = []  # only the orchestrator's thread uses it

    def begin(self) -> Staged:
        with self._opening:
            if not (self.folder and self.folder.is_dir()):
                self._remove_folder()
                self._remove_abandoned()
                if self._may_make_parent:
                    self._parent.mkdir(parents=True, exist_ok=True)
                folder = Path(tempfile.mkdtemp(prefix=self._prefix, dir=self._parent))
                self._lock = os.open(folder, os.O_RDONLY)
                fcntl.flock(self._lock, fcntl.LOCK_EX)
                self.folder = folder
            return Staged(self.folder / f"version-{next(self._numbers)}", self)

    def close(self) -> None:
        self.pins.close()
        self._remove_folder()

    def _remove_folder(self) -> None:
        folder, self.folder = self.folder, None
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(self._lock)

    def _remove_abandoned(self) -> None:
        """Those of engines that were killed. An empty one may be about to be locked."""
        for folder in self._parent.glob(f"{self._prefix}*"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, lock := os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
                if os.fstat(lock).st_uid == os.geteuid() and any(folder.iterdir()):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)


def _in_buckets(named_tensors: Any) -> Iterator[dict[str, Any]]:
    import torch

    bucket, size = dict[str, Any](), 0
    for name, given in _pairs(named_tensors):
        given = given.full_tensor() if hasattr(given, "full_tensor") else given  # FSDP's shards
        if not hasattr(given, "dtype") or getattr(given, "is_meta", False):
            raise ValueError(f"the weight {name} must be a tensor with values, not {type(given).__name__}")
        if name in bucket or size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = {}, 0
        try:
            bucket[name] = torch.as_tensor(given).detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"the weight {name} cannot be copied as a dense tensor: {error}") from None
        if bucket[name].is_complex():
            raise ValueError(f"the weight {name} is {given.dtype}, not float32, float16 or bfloat16")
        size += bucket[name].nbytes
    if bucket:
        yield bucket


def _pairs(given: Any) -> Iterator[tuple[str, Any]]:
    """From a mapping, from pairs, or from buckets of either."""
    if isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[0], str):
        yield given[0], given[1]
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes) and not hasattr(given, "dtype"):
        for item in given.items() if isinstance(given, Mapping) else given:
            yield from _pairs(item)
    else:
        raise ValueError(f"an update is made of pairs of a name and a tensor, and this has a {type(given).__name__}")
