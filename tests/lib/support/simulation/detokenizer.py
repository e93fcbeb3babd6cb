"""A fake detokenizer process, around the real manager."""

from continuo.managers.control_messages import Ready
from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.messages import TextBatch
from support.simulation.model import VOCABULARY
from support.simulation.workers import ReplicaProcess
from support.simulation.world import Link


class FakeDetokenizer(ReplicaProcess):
    def __init__(self, world, child_id, replica):
        super().__init__(world, child_id, replica, "detokenizer")
        self._manager = DetokenizerManager(VOCABULARY)
        self._text = Link(world, self._deliver)
        self._open_sequences = 0
        self._is_stopped = False

    def stop(self):
        super().stop()
        self._is_stopped = True

    def held(self):
        return {"open sequences": range(self._open_sequences)}

    def send_stale(self, pieces):
        """Sends pieces that an earlier detokenizer made. Only their epochs show that they are out of date."""
        self._text.send(TextBatch(pieces))

    def turn(self):
        if self.inbox and not self.is_ready:
            self.inbox.popleft()
            self.announce(Ready())
        while self.inbox:
            tokens = self.inbox.popleft()
            poison = self.world.poison_for_detokenizer(tokens)
            if poison:
                self.crash_on(poison)
                break
            batch = self._manager.process(tokens)
            self._open_sequences = batch.open_sequences
            self._text.send(batch)

    def _deliver(self, batch):
        if self._is_stopped:
            self.world.stale_pieces += batch.pieces
            self.world.log("front <- (late)", self, batch.pieces)
        else:
            self.world.log("front <-", self, batch.pieces, f"overrun={batch.overrun}")
        self.world.front.on_text(self, batch)
