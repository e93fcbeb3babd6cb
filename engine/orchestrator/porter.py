"""A worker's side of a handover: it lends and reserves blocks and features, and its dock moves them.

Every rank has a porter, which moves its own shard. They take the same messages, so they hold the same blocks.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import attrgetter

from torch import Tensor

from continuo.engine.orchestrator.links import Encode, Fetch, Keep, Moved, Release, Work
from continuo.engine.orchestrator.transfer.dock import Dock, Outcome
from continuo.engine.orchestrator.transfer.records import Wanted
from continuo.engine.orchestrator.transfer.rows import Rows
from continuo.engine.orders import Verdict
from continuo.engine.worker.host import Stores, WorkerHost
from continuo.engine.worker.peers import Peers
from continuo.managers.messages import Stats, TokenBatch
from continuo.managers.scheduler.lending import lend, reserve

_BLOCKS = b"blocks"


@dataclass(slots=True)
class _Holding:
    order: Keep | Fetch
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


class Porter:
    def __init__(self, host: WorkerHost, dock: Dock, peers: Peers, report: Callable[[Moved], None]) -> None:
        self._host, self._dock, self._peers, self._report = host, dock, peers, report
        self._holdings: dict[int, _Holding] = {}  # by shipment
        self._kept: dict[int, _Holding] = {}  # by the id of a sequence that has yet to end
        self._queue: dict[int, Fetch] = {}  # those that wait for room, in order of arrival
        self._imports: dict[int, _Import] = {}
        self._new_stats: Callable[[], Stats] | None = None  # set when blocks have moved with no step to report it

    @property
    def has_work(self) -> bool:
        return self._host.has_work or bool(self._queue or self._imports or self._new_stats)

    def progress(self) -> int:
        return self._host.progress()

    def handle(self, message: Work) -> Verdict | None:
        assert not isinstance(message, Encode)
        if isinstance(message, Release):
            self._release(message.shipment)
        elif isinstance(message, Keep | Fetch):
            holding = self._holdings[message.shipment] = _Holding(message, self._host.stores())
            holding.stores.features.pin(message.images)
            if isinstance(message, Fetch):
                self._queue[message.shipment] = message
            else:
                self._kept |= dict.fromkeys(message.sequence_ids, holding)
                self._dock.offer(message.shipment, None)
        else:
            return self._host.handle(message)
        return None

    def step(self) -> TokenBatch | None:
        self._finish_imports()
        while self._queue and self._begin_import(fetch := min(self._queue.values(), key=attrgetter("priority"))):
            del self._queue[fetch.shipment]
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
        features = {key: Rows([stores.features[key]]) for key in order.images if key in stores.features}
        self._dock.offer(order.shipment, features | {_BLOCKS: Rows(stores.blocks, holding.blocks)})
        # Its sequence may end with this token, and the siblings may need these very blocks to run.
        self._report(Moved(order.shipment))

    def _begin_import(self, order: Fetch) -> bool:
        stores = (holding := self._holdings[order.shipment]).stores
        lacking = {key: count for key, count in order.images.items() if key not in stores.features}
        if self._is_on_its_way(order, lacking) or (lacking and not stores.features.make_room() and self._host.has_work):
            return False
        if not (room := reserve(stores.scheduler, order.hashes, order.priority)):
            return False
        if room.num_known < len(room.blocks):
            self._host.finish_writing()
        holding.blocks, row = room.blocks, stores.feature_row
        features = {key: row.new_empty(count, row.shape[1]) for key, count in lacking.items()}
        wanted = {key: Wanted(Rows([own])) for key, own in features.items()}
        wanted[_BLOCKS] = Wanted(Rows(stores.blocks, room.blocks), room.num_known)
        outcome = self._dock.fetch(order.shipment, order.sources[self._peers.rank % len(order.sources)], wanted)
        waited_s = time.monotonic() - holding.since
        self._imports[order.shipment] = _Import(holding, room.num_known, features, waited_s, outcome)
        return True

    def _is_on_its_way(self, order: Fetch, lacking: dict[bytes, int]) -> bool:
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
        for shipment, outcomes in zip(list(self._imports), zip(*self._peers.exchange(own), strict=True), strict=True):
            if None in outcomes:
                continue
            done, (errors, sizes, seconds) = self._imports.pop(shipment), zip(*outcomes, strict=True)
            holding, error = done.holding, next(filter(None, errors), None)
            if not error:
                holding.stores.scheduler.pool.publish(holding.blocks or [], holding.order.hashes)
                for key, features in done.features.items():
                    holding.stores.features.add(key, features)
            self._report(Moved(shipment, error, done.waited_s, max(seconds), sum(sizes), done.num_known))

    def _release(self, shipment: int) -> None:
        self._dock.withdraw(shipment)
        self._queue.pop(shipment, None)
        self._imports.pop(shipment, None)
        if holding := self._holdings.pop(shipment, None):
            for sequence_id in holding.order.sequence_ids if isinstance(holding.order, Keep) else ():
                if self._kept.get(sequence_id) is holding:
                    del self._kept[sequence_id]
            holding.stores.features.unpin(holding.order.images)
            holding.stores.scheduler.pool.release(holding.blocks or [])
            self._new_stats = holding.stores.scheduler.stats
