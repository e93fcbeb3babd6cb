"""Steers tensors from one stage to the next: images' features from an encoder, and KV blocks from a prompt's reader.

The source offers them, the target makes room and fetches them into its caches, and only then are the sequences placed
there. They are placed in the same way as after a restart. So whatever did not arrive is simply computed again.
"""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from continuo.engine.orchestrator.crew import Crew
from continuo.engine.orchestrator.ledger import Entry, Ledger
from continuo.managers.control_messages import EncodeImages, ExportKV, ImportKV, ReleaseTransfer, TransferDone

logger = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Handover:
    id: int
    entries: list[Entry]
    source: Crew
    hashes: list[bytes]
    images: dict[bytes, int]
    target: Crew | None = None
    offered_at: float = 0.0
    has_arrived: bool = False
    followers: list[Entry] = field(default_factory=list)  # they need nothing of it, but came later

    @property
    def priority(self) -> int:
        return self.entries[0].request.priority


class Handovers:
    def __init__(self, ledger: Ledger, choose_target: Callable[[Handover], Crew | None]) -> None:
        self._ledger, self._choose_target = ledger, choose_target
        self._ids = itertools.count()
        self.open: dict[int, Handover] = {}
        self.inbound: Counter[str] = Counter()  # the sequences on their way to each worker, or queued at an encoder
        self._of: dict[Entry, Handover] = {}
        self._releases: list[tuple[Crew, int]] = []

    def encode(self, siblings: list[Entry], source: Crew, images: dict[bytes, int]) -> None:
        source.send(EncodeImages(self._open(siblings, source, [], images), siblings[0].request.extras))
        self.inbound[source.name] += len(siblings)
        for entry in siblings:
            self._ledger.park(entry)

    def read(self, siblings: list[Entry], source: Crew, hashes: list[bytes], images: dict[bytes, int]) -> None:
        """Call it before they are submitted there."""
        source.send(
            ExportKV(self._open(siblings, source, hashes, images), [own.id for own in siblings], hashes, images)
        )

    def queue_behind(self, siblings: list[Entry], target: Crew) -> bool:
        """Has them wait for the last fetch that may lack room there, if any. Otherwise they would keep taking it."""
        stats = target.stats
        room = -1 if stats.waiting else target.num_blocks - stats.blocks_in_use - stats.running
        due = [
            own
            for own in (self.open.values() if self.inbound[target.name] else ())
            if own.target is target and not own.has_arrived and own.priority <= siblings[0].request.priority
        ]
        if not any(len(own.hashes) > room for own in due):
            return False
        max(due, key=lambda own: (own.priority, own.offered_at)).followers += siblings
        self.inbound[target.name] += len(siblings)
        for entry in siblings:
            self._ledger.park(entry)
        return True

    def take_up_read_prompts(self) -> None:
        while self._ledger.handed_over:
            entries, self._ledger.handed_over = self._ledger.handed_over, []
            for entry in entries:
                if entry.id not in self._ledger.parked:
                    continue
                if not (handover := self._of.get(entry)):
                    self._ledger.unpark(entry, None)
                elif handover.has_arrived:
                    self._ledger.unpark(entry, handover.target.name if handover.target else "")
                elif not handover.target:
                    self._fetch(handover)

    def note(self, crew: Crew, moved: TransferDone) -> None:
        if not (handover := self.open.get(moved.transfer_id)) or handover.has_arrived:
            return
        crew.totals["waiting_seconds_total"] += moved.waited_s
        if crew is handover.source:
            if not handover.target:  # or else its first token came sooner
                self._fetch(handover) if not moved.error else self._arrive(handover)
            return
        if moved.error:
            logger.warning(
                "%s computes again what %s could not send it: %s", crew.name, handover.source.name, moved.error
            )
        crew.totals["transfer_seconds_total"] += moved.transfer_s
        crew.totals["handover_seconds_total"] += time.monotonic() - handover.offered_at
        crew.totals["transfer_bytes_total"] += moved.size
        crew.totals["transfer_blocks_skipped_total"] += moved.blocks_skipped
        crew.totals["transfer_failures_total" if moved.error else "transfers_total"] += 1
        self._arrive(handover)

    def lose(self, crew: Crew) -> None:
        for handover in [own for own in self.open.values() if crew in (own.source, own.target)]:
            if handover.target and not handover.has_arrived:
                handover.target.totals["transfer_failures_total"] += 1
            self._arrive(handover, is_prepared=crew is not handover.target)
            self._close(handover)

    def sweep(self) -> None:
        """Closes those whose sequences have all moved on, or ended."""
        for handover in list(self.open.values()):
            if not any(self._is_under_way(entry, handover) for entry in handover.entries):
                self._close(handover)

    def send_releases(self) -> None:
        """After the sequences have been submitted, so that their blocks are held without a break."""
        releases, self._releases = self._releases, []
        for crew, transfer_id in releases:
            if crew.state:  # or else these are not the ranks that held it
                crew.send(ReleaseTransfer(transfer_id))

    def _open(self, siblings: list[Entry], source: Crew, hashes: list[bytes], images: dict[bytes, int]) -> int:
        handover = Handover(next(self._ids), siblings, source, hashes, images)
        self.open[handover.id] = handover
        self._of |= dict.fromkeys(siblings, handover)
        return handover.id

    def _fetch(self, handover: Handover) -> None:
        if not (target := self._choose_target(handover)):
            return self._arrive(handover)
        self._count(handover, -1)
        handover.target, handover.offered_at = target, time.monotonic()
        self._count(handover, 1)
        target.send(ImportKV(handover.id, handover.source.docks, handover.hashes, handover.images, handover.priority))

    def _arrive(self, handover: Handover, is_prepared: bool = True) -> None:
        if handover.has_arrived:
            return
        self._count(handover, -1)
        handover.has_arrived, target = True, handover.target
        self._releases += [(crew, handover.id) for crew in (handover.source, target) if crew]
        for entry in [own for own in handover.entries if self._of.get(own) is handover] + handover.followers:
            if entry.id in self._ledger.parked:
                self._ledger.unpark(entry, (target.name if target else "") if is_prepared else None)

    def _close(self, handover: Handover) -> None:
        self._arrive(handover)
        del self.open[handover.id]
        for entry in handover.entries:
            if self._of.get(entry) is handover:
                del self._of[entry]

    def _count(self, handover: Handover, sign: int) -> None:
        if crew := handover.target or (handover.source if handover.source.stage == "encode" else None):
            self.inbound[crew.name] += sign * (len(handover.entries) + len(handover.followers))

    def _is_under_way(self, entry: Entry, handover: Handover) -> bool:
        is_being_read = entry.id in self._ledger.placed and entry.hands_over
        return self._of.get(entry) is handover and (is_being_read or entry.id in self._ledger.parked)
