"""Keeps the files of the adapters that were loaded while serving, for as long as a worker may read them."""

import threading
from collections.abc import Sequence

from continuo.configs.model_files import ModelFiles
from continuo.configs.pins import PinnedFolder
from continuo.engine.pinning.pins import Pins


class AdapterPins(Pins):
    def __init__(self) -> None:
        super().__init__()
        self._settled: list[PinnedFolder] = []
        self._settling = threading.Lock()

    def settle(self, folders: Sequence[PinnedFolder]) -> None:
        """Lets `prune` release these folders, whose load has now been made or refused."""
        with self._settling:
            self._settled += folders

    def prune(self, in_use: Sequence[ModelFiles]) -> None:
        """Releases the settled folders that none of these versions of the model reads."""
        read = {pinned for files in in_use for pinned in files.pinned_adapters}
        with self._settling:
            unread = [pinned for pinned in self._settled if pinned not in read]
            self._settled = [pinned for pinned in self._settled if pinned in read]
        for pinned in unread:
            self.release(pinned)
