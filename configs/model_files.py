"""Which files a worker loads."""

import msgspec

from continuo.configs.adapters import AdapterFiles
from continuo.configs.model import ModelConfig
from continuo.configs.pins import PinnedFolder


class ModelFiles(msgspec.Struct, frozen=True):
    """What a worker loads."""

    shape: ModelConfig
    folder: bytes  # a path need not be valid Unicode
    draft: "ModelFiles | None" = None
    adapters: tuple[AdapterFiles, ...] = ()
    is_random: bool = False  # the folder's weights are made up, not read
    updates: tuple[bytes, ...] = ()  # safetensors files whose tensors replace the folder's, oldest first
    # What the paths above held at the start. A worker loads from these, through `engine.pinning.models`.
    pinned: PinnedFolder | None = None
    pinned_adapters: tuple[PinnedFolder, ...] = ()
    pinned_updates: tuple[PinnedFolder, ...] = ()
    refusal: str | None = None  # if the names of the folder's tensors may be looked at, but their values are others
