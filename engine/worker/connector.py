"""A worker's side of a handover: it lends and reserves blocks and features, and its dock moves them.

Every rank has a porter, which moves its own shard. They take the same messages, so they hold the same blocks.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import attrgetter

from torch import Tensor

from continuo.engine.orchestrator.transport.messages import Wanted
from continuo.engine.orchestrator.transport.tensor_rows import TensorRows
from continuo.engine.orchestrator.transport.transport import Outcome, TensorTransport
from continuo.engine.worker.rank_group import RankGroup
from continuo.engine.worker.worker import Stores, Worker
from continuo.managers.control_messages import (
    CommandResult,
    EncodeImages,
    ExportKV,
    ImportKV,
    ReleaseTransfer,
    TransferDone,
    Work,
)
from continuo.managers.messages import Stats, TokenBatch
from continuo.managers.scheduler.lending import lend, reserve

_BLOCKS = b"blocks"


@dataclass(slots=True)
class _Holding:
    order: ExportKV | ImportKV
    stores: Stores
    blocks: list[int] | None = None
    since: float = field(default_factory=time.monotonic)


@dataclass(slots=True)
class _Import:
    holding: _Holding
    num_known: int
    features: dict[bytes, Tensor]
    waited_s: float
    outcome: Future[Outcome]


class KVConnector:
    def __init__(
        self, host: Worker, dock: TensorTransport, peers: RankGroup, report: Callable[[TransferDone], None]
    ) -> None:
        self._host, self._dock, self._peers, self._report = host, dock, peers, report
        self._holdings: dict[int, _Holding] = {}  # by shipment
        self._kept: dict[int, _Holding] = {}  # by the id of a sequence that has yet to end
        self._queue: dict[int, ImportKV] = {}  # those that wait for room, in order of arrival
        self._imports: dict[int, _Import] = {}
        self._new_stats: Callable[[], Stats] | None = None  # set when blocks have moved with no step to report it

    @property
    def has_work(self) -> bool:
        return self._host.has_work or bool(self._queue or self._imports or self._new_stats)

    def progress(self) -> int:
        return self._host.progress()

    def handle(self, message: Work) -> CommandResult | None:
        assert not isinstance(message, EncodeImages)
        if isinstance(message, ReleaseTransfer):
            self._release(message.transfer_id)
        elif isinstance(message, ExportKV | ImportKV):
            holding = self._holdings[message.transfer_id] = _Holding(message, self._host.stores())
            holding.stores.features.pin(message.images)
            if isinstance(message, ImportKV):
                self._queue[message.transfer_id] = message
            else:
                self._kept |= dict.fromkeys(message.sequence_ids, holding)
                self._dock.offer(message.transfer_id, None)
        else:
            return self._host.handle(message)
        return None

    def step(self) -> TokenBatch | None:
        self._finish_imports()
        while self._queue and self._begin_import(fetch := min(self._queue.values(), key=attrgetter("priority"))):
            del self._queue[fetch.transfer_id]
        report = self._host.step()
        for sequence_id, ending in report.endings.items() if report and self._kept else ():
            # An abort may be of the same id's earlier placing.
            if ending.reason == "length" and (holding := self._kept.pop(sequence_id, None)) and holding.blocks is None:
                self._offer(holding)  # now, before the next step can evict them
        if self._new_stats:
            report = report or TokenBatch()
            report.stats, self._new_stats = self._new_stats(), None
        return report

    def _offer(self, holding: _Holding) -> None:
        order, stores = holding.order, holding.stores
        holding.blocks, self._new_stats = lend(stores.scheduler, order.hashes), stores.scheduler.stats
        features = {key: TensorRows([stores.features[key]]) for key in order.images if key in stores.features}
        self._dock.offer(order.transfer_id, features | {_BLOCKS: TensorRows(stores.blocks, holding.blocks)})
        # Its sequence may end with this token, and the siblings may need these very blocks to run.
        self._report(TransferDone(order.transfer_id))

    def _begin_import(self, order: ImportKV) -> bool:
        stores = (holding := self._holdings[order.transfer_id]).stores
        lacking = {key: count for key, count in order.images.items() if key not in stores.features}
        if self._is_on_its_way(order, lacking) or (lacking and not stores.features.make_room() and self._host.has_work):
            return False
        if not (room := reserve(stores.scheduler, order.hashes, order.priority)):
            return False
        if room.num_known < len(room.blocks):
            self._host.finish_writing()
        holding.blocks, row = room.blocks, stores.feature_row
        features = {key: row.new_empty(count, row.shape[1]) for key, count in lacking.items()}
        wanted = {key: Wanted(TensorRows([own])) for key, own in features.items()}
        wanted[_BLOCKS] = Wanted(TensorRows(stores.blocks, room.blocks), room.num_known)
        outcome = self._dock.fetch(order.transfer_id, order.sources[self._peers.rank % len(order.sources)], wanted)
        waited_s = time.monotonic() - holding.since
        self._imports[order.transfer_id] = _Import(holding, room.num_known, features, waited_s, outcome)
        return True

    def _is_on_its_way(self, order: ImportKV, lacking: dict[bytes, int]) -> bool:
        """Whether another import brings some of it. Waiting for that sends a shared prefix only once."""
        for other in self._imports.values():
            first_new = other.holding.order.hashes[other.num_known : other.num_known + 1]
            if (
                first_new and order.hashes[other.num_known : other.num_known + 1] == first_new
            ) or lacking.keys() & other.features.keys():
                return True
        return False

    def _finish_imports(self) -> None:
        if not self._imports:
            return
        own = [each.outcome.result() if each.outcome.done() else None for each in self._imports.values()]
        for transfer_id, outcomes in zip(
            list(self._imports), zip(*self._peers.exchange(own), strict=True), strict=True
        ):
            if None in outcomes:
                continue
            done, (errors, sizes, seconds) = self._imports.pop(transfer_id), zip(*outcomes, strict=True)
            holding, error = done.holding, next(filter(None, errors), None)
            if not error:
                holding.stores.scheduler.pool.publish(holding.blocks or [], holding.order.hashes)
                for key, features in done.features.items():
                    holding.stores.features.add(key, features)
            self._report(TransferDone(transfer_id, error, done.waited_s, max(seconds), sum(sizes), done.num_known))

    def _release(self, transfer_id: int) -> None:
        self._dock.withdraw(transfer_id)
        self._queue.pop(transfer_id, None)
        self._imports.pop(transfer_id, None)
        if holding := self._holdings.pop(transfer_id, None):
            for sequence_id in holding.order.sequence_ids if isinstance(holding.order, ExportKV) else ():
                if self._kept.get(sequence_id) is holding:
                    del self._kept[sequence_id]
            holding.stores.features.unpin(holding.order.images)
            holding.stores.scheduler.pool.release(holding.blocks or [])
            self._new_stats = holding.stores.scheduler.stats
