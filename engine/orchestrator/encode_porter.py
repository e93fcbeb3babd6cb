"""The encode stage's side of a handover: it encodes images, and offers their features until they are released."""

import time
from collections.abc import Callable

from continuo.engine.orchestrator.links import Encode, Moved, Release
from continuo.engine.orchestrator.transfer.dock import Dock
from continuo.engine.orchestrator.transfer.rows import Rows
from continuo.engine.orders import Order, Verdict
from continuo.engine.worker.encode_host import EncodeHost
from continuo.managers.messages import Choice, Request, Sampling

_UNUSED = Sampling(seed=0, max_tokens=0)


class EncodePorter:
    def __init__(self, host: EncodeHost, dock: Dock, report: Callable[[Moved], None]) -> None:
        self._host, self._dock, self._report = host, dock, report
        self._arrivals: dict[int, float] = {}  # by shipment, until it is encoded
        self._offered: set[int] = set()
        self._free_since = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._arrivals)

    def progress(self) -> int:
        return self._host.platform.ops.progress()

    def handle(self, message: Encode | Release | Order) -> Verdict | None:
        if not isinstance(message, Encode | Release):
            return self._host.obey(message)
        images, shipment = self._host.images, message.shipment
        assert images
        if isinstance(message, Encode):
            self._arrivals[shipment] = time.monotonic()
            images.add(
                Request(prompt_token_ids=[], choices=[Choice(shipment)], sampling=_UNUSED, extras=message.extras)
            )
        else:
            self._dock.withdraw(shipment)
            self._arrivals.pop(shipment, None)
            self._offered.discard(shipment)
            images.take(shipment)
            images.release(shipment)
        return None

    def step(self) -> None:
        if not (images := self._host.images):
            return
        # While features that wait to be fetched fill the cache, it encodes no more.
        for request, failure in images.advance(is_idle=not self._offered):
            shipment = request.choices[0].sequence_id
            if not failure:
                self._offered.add(shipment)
                self._dock.offer(shipment, {own.key: Rows([images.features_of(own)]) for own in request.extras.images})
            self._report(Moved(shipment, failure, waited_s=max(self._free_since - self._arrivals.pop(shipment), 0)))
            self._free_since = time.monotonic()
