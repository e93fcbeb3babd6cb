"""What the workers are doing, added up for the engine and one by one for each stage."""

import time
from collections.abc import Iterable
from typing import Any

from msgspec.structs import astuple, replace

from continuo.engine.orchestrator.crew import Crew
from continuo.engine.orchestrator.ledger import Entry
from continuo.managers.messages import Stats, TextBatch
from continuo.managers.metrics import STAGE_COUNTERS

_BUSY_WINDOW_S = 2.0


class BusyShare:
    def __init__(self) -> None:
        self.value, self._at, self._compute_s = 0.0, time.monotonic(), 0.0

    def mark(self, compute_s: float) -> None:
        if (elapsed := time.monotonic() - self._at) >= _BUSY_WINDOW_S:
            self.value = min(max((compute_s - self._compute_s) / elapsed, 0), 1)
            self._at, self._compute_s = self._at + elapsed, compute_s


class Reports:
    def __init__(self) -> None:
        self._stats, self._open_sequences = Stats(), 0
        self._busy: dict[Crew, BusyShare] = {}

    def add(self, crew: Crew, batch: TextBatch) -> TextBatch:
        """Gives the batch the whole engine's figures, in place of its worker's."""
        if batch.queue_seconds:
            crew.totals["waiting_seconds_total"] += sum(batch.queue_seconds.values())
        if batch.stats:
            each = zip(astuple(self._stats), astuple(batch.stats), astuple(crew.stats), strict=True)
            self._stats = Stats(*(total + new - old for total, new, old in each))
            self._open_sequences += batch.open_sequences - crew.open_sequences
            crew.stats, crew.open_sequences = batch.stats, batch.open_sequences
            batch.stats, batch.open_sequences = self._stats, self._open_sequences
        return batch

    def lose(self, crew: Crew, with_ranks: bool) -> TextBatch:
        """Call it before they are retired. What the worker has done stays in the totals."""
        batch = self.add(
            crew, TextBatch(stats=replace(crew.stats, running=0, waiting=0, blocks_in_use=0, num_blocks=0))
        )
        if with_ranks and crew.ranks:
            crew.stats = Stats()
            crew.totals["compute_seconds_total"] += crew.ranks[0].usage.compute_s
        return batch

    def tick(self, crews: Iterable[Crew]) -> None:
        self._busy = {crew: self._busy.get(crew) or BusyShare() for crew in crews}
        for crew, share in self._busy.items():
            share.mark(_compute_s(crew))

    def describe(self, crew: Crew, placed: list[Entry], inbound: list[Entry]) -> dict[str, Any]:
        """Safe from another thread."""
        ranks, stats = crew.ranks, crew.stats
        unread = [own for own in placed if len(own.token_ids) == own.placed_length] + inbound
        status = (
            "draining" if crew.is_draining else "ok" if crew.is_ready else "recovering" if crew.failures else "starting"
        )
        gauges = {
            "running": stats.running,
            "waiting": stats.waiting,
            "inbound": len(inbound),
            "pending_tokens": sum(len(own.request.prompt_token_ids) + len(own.token_ids) for own in unread),
            "kv_usage": stats.blocks_in_use / max(stats.num_blocks, 1),
            "busy": self._busy.get(crew, BusyShare()).value,
            "memory_bytes": sum(rank.usage.memory_bytes for rank in ranks),
            "slots_in_use": sum(rank.usage.slots_in_use for rank in ranks),
        }
        counters = {name: crew.totals.get(name, 0) for name in STAGE_COUNTERS}
        about = {"name": crew.name, "stage": crew.stage, "status": status}
        return about | gauges | counters | {"compute_seconds_total": _compute_s(crew)}


def _compute_s(crew: Crew) -> float:
    return crew.totals.get("compute_seconds_total", 0) + sum(rank.usage.compute_s for rank in crew.ranks[:1])
