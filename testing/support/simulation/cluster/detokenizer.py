"""A fake detokenizer process, around the real manager."""

from msgspec.structs import replace

from continuo.managers.cluster.events import TextReceived
from continuo.managers.control_messages import Ready
from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.messages import TextBatch
from support.simulation.clock import Link
from support.simulation.cluster.model import VOCABULARY
from support.simulation.process import FakeProcess


class FakeDetokenizer(FakeProcess):
    def __init__(self, world, spawn):
        super().__init__(world, spawn, spawn.replica)
        self._manager = DetokenizerManager(VOCABULARY)
        self._text = Link(world, self._deliver)
        self._last_pieces = []
        self._open_sequences = 0

    def held(self):
        return {"open sequences": range(self._open_sequences)}

    def stop(self):
        super().stop()
        self.world.stale_pieces += map(replace, self._last_pieces)

    def send_stale(self, pieces):
        """Repeats pieces of a detokenizer that was replaced. Only their epochs show that they are out of date."""
        self._text.send(TextBatch(pieces))

    def turn(self):
        if self.inbox and not self.is_ready:
            self.inbox.popleft()
            self.announce(Ready())
        while self.inbox:
            tokens = self.inbox.popleft()
            poison = self._poison_in(tokens) if self.world.poisons else None
            if poison:
                self.world.strike(self, poison)
                break
            batch = self._manager.process(tokens)
            self._last_pieces = batch.pieces or self._last_pieces
            self._open_sequences = batch.open_sequences
            self._text.send(batch)

    def _poison_in(self, tokens):
        for poison in self.world.poisons.values():
            if poison.place == "detokenizer" and poison.request.choices[0].sequence_id in tokens.sequence_ids:
                return poison
        return None

    def _deliver(self, batch):
        if self.is_stopped:
            self.world.counts["late text"] += 1
        self.world.front.post(TextReceived(self.id, batch))
