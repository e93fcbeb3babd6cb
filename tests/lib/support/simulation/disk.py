"""Fake files of staged weights. Each update is one file or folder, named by its number."""

from msgspec.structs import replace

from support.simulation.world import Violation

BASE = b"0"


def names_in(files):
    return {files.folder, *files.updates}


def weights_in(files):
    """Returns the number of the last update in these files, which stands for the values of all weights."""
    return int(files.updates[-1] if files.updates else files.folder)


class FakeDisk:
    def __init__(self, world):
        self.world = world
        self.names = {BASE}
        self.committed = set()
        self.flaws = {}  # by the number of an update that has yet to be settled: what it does to a worker

    def has(self, files):
        return self.names >= names_in(files)

    def prune(self, in_use):
        """Removes the committed updates that none of these files need."""
        unused = self.committed.difference(*map(names_in, in_use))
        self.world.log("front prunes", sorted(unused))
        for child in self.world.children:
            state = getattr(child, "assigned_state", None)
            if state and unused & names_in(state.files):
                raise Violation(f"files were removed that {child} was told to load")
        self.names -= unused
        self.committed -= unused


class FakeStaged:
    """Stands in for `Staged`: a whole checkpoint, or one bucket of tensors."""

    def __init__(self, disk, number, is_checkpoint):
        self._disk = disk
        self.number = number
        self._name = b"%d" % number
        self.buckets = [] if is_checkpoint else [self._name]
        disk.names.add(self._name)

    def __repr__(self):
        return f"weights {self.number}"

    def over(self, files):
        if self.buckets:
            return replace(files, updates=(*files.updates, self._name))
        return replace(files, folder=self._name, updates=())

    def commit(self, files, check):
        self._disk.committed.add(self._name)
        updated = self.over(files)
        return replace(updated, updates=tuple(updated.updates[index] for index in check.needed))

    def prune_around(self, in_use):
        self._disk.prune(in_use)

    def discard(self):
        self._disk.names.discard(self._name)
        self._disk.committed.discard(self._name)
