"""Fake files of staged weights. Each update is one file or folder, named by its number."""

from continuo.configs.model_files import StagedFiles
from support.simulation.clock import Violation

BASE = b"0"


def names_in(files):
    return {files.folder, *files.updates}


def weights_in(files):
    """Returns the number of the last update in these files, which stands for the values of all weights."""
    return int(files.updates[-1] if files.updates else files.folder)


class FakeDisk:
    def __init__(self, world):
        self._world = world
        self.names = {BASE}
        self.flaws = {}  # by the number of an update that has yet to be settled: what it does to a worker
        self._committed = set()

    def has(self, files):
        return self.names >= names_in(files)

    def stage(self, number, is_checkpoint):
        """Writes an update: a whole checkpoint, or one bucket of tensors."""
        name = b"%d" % number
        self.names.add(name)
        return StagedFiles(number, name, () if is_checkpoint else (name,))

    def commit(self, number):
        self._committed.add(b"%d" % number)

    def discard(self, number):
        self._remove({b"%d" % number})

    def prune(self, in_use):
        """Removes the committed updates that none of these files need."""
        self._remove(self._committed.difference(*map(names_in, in_use)))

    def _remove(self, names):
        for child in self._world.children:
            state = getattr(child, "assigned_state", None)
            if state and names & names_in(state.files):
                raise Violation(f"the files {sorted(names)} were removed, though {child} was told to load them")
        self.names -= names
        self._committed -= names
