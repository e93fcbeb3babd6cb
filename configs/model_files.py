"""Which files a worker loads, and how a weight update changes that."""

import msgspec
from msgspec.structs import replace

from continuo.configs.adapters import AdapterFiles
from continuo.configs.model import ModelConfig
from continuo.configs.pins import PinnedFolder


class ModelFiles(msgspec.Struct, frozen=True):
    """The files of one version of a model: its checkpoint, adapters, weight updates and draft model."""

    model_config: ModelConfig
    folder: bytes  # a path need not be valid Unicode
    draft: "ModelFiles | None" = None
    adapters: tuple[AdapterFiles, ...] = ()
    is_dummy: bool = False  # --load-format dummy: the base weights are random
    needs_folder: bool = True  # False once updates have replaced every tensor of the base checkpoint
    updates: tuple[bytes, ...] = ()  # safetensors files whose tensors replace the folder's, oldest first
    # What the paths above held at the start. A worker loads from these, through `engine.pinning.models`.
    pinned: PinnedFolder | None = None
    pinned_adapters: tuple[PinnedFolder, ...] = ()
    pinned_updates: tuple[PinnedFolder, ...] = ()
    # Set if the base weights have been overwritten. Their names can still be listed, but reading one raises this.
    read_error: str | None = None

    @property
    def reads_folder(self) -> bool:
        """Whether a load opens the base checkpoint's weights."""
        return self.needs_folder and not self.is_dummy


class StagedFiles(msgspec.Struct, frozen=True):
    """A weight update that is completely on disk: either buckets of tensors, or a whole checkpoint."""

    id: int
    folder: bytes = b""
    buckets: tuple[bytes, ...] = ()  # their paths; empty for a whole checkpoint
    pinned: tuple[PinnedFolder, ...] = ()  # each bucket, or the checkpoint
    checksum: str = ""  # of its weights

    def over(self, files: ModelFiles) -> ModelFiles:
        """Returns `files` with this update applied."""
        if self.buckets:
            return replace(
                files, updates=files.updates + self.buckets, pinned_updates=files.pinned_updates + self.pinned
            )
        return replace(
            files,
            folder=self.folder,
            pinned=self.pinned[0] if self.pinned else None,
            is_dummy=False,
            needs_folder=True,
            updates=(),
            pinned_updates=(),
        )

    def committed_over(self, files: ModelFiles, needed: tuple[int, ...], needs_folder: bool) -> ModelFiles:
        """Returns `over(files)`, less the files that validation found to be replaced entirely.

        `needed` has the indices of the updates that are still read.
        """
        updated = self.over(files)
        if updated.pinned and not needs_folder:
            updated = replace(updated, needs_folder=False, pinned=updated.pinned.without_weights())
        return replace(
            updated,
            updates=tuple(path for index, path in enumerate(updated.updates) if index in needed),
            pinned_updates=tuple(pinned for index, pinned in enumerate(updated.pinned_updates) if index in needed),
        )
