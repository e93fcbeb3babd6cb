"""The encode stage's side of a handover: it encodes images, and offers their features until they are released."""

import time
from collections.abc import Callable

from continuo.engine.orchestrator.transport.tensor_rows import TensorRows
from continuo.engine.orchestrator.transport.transport import TensorTransport
from continuo.engine.worker.encode_worker import EncodeWorker
from continuo.managers.control_messages import CommandResult, EncodeImages, ReleaseTransfer, TransferDone, WorkerCommand
from continuo.managers.messages import Choice, Request, Sampling

_UNUSED = Sampling(seed=0, max_tokens=0)


class EncoderConnector:
    def __init__(self, host: EncodeWorker, dock: TensorTransport, report: Callable[[TransferDone], None]) -> None:
        self._host, self._dock, self._report = host, dock, report
        self._arrivals: dict[int, float] = {}  # by shipment, until it is encoded
        self._offered: set[int] = set()
        self._free_since = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._arrivals)

    def progress(self) -> int:
        return self._host.platform.ops.progress()

    def handle(self, message: EncodeImages | ReleaseTransfer | WorkerCommand) -> CommandResult | None:
        if not isinstance(message, EncodeImages | ReleaseTransfer):
            return self._host.obey(message)
        images, transfer_id = self._host.images, message.transfer_id
        assert images
        if isinstance(message, EncodeImages):
            self._arrivals[transfer_id] = time.monotonic()
            images.add(
                Request(prompt_token_ids=[], choices=[Choice(transfer_id)], sampling=_UNUSED, extras=message.extras)
            )
        else:
            self._dock.withdraw(transfer_id)
            self._arrivals.pop(transfer_id, None)
            self._offered.discard(transfer_id)
            images.take(transfer_id)
            images.release(transfer_id)
        return None

    def step(self) -> None:
        if not (images := self._host.images):
            return
        # While features that wait to be fetched fill the cache, it encodes no more.
        for request, failure in images.advance(is_idle=not self._offered):
            transfer_id = request.choices[0].sequence_id
            if not failure:
                self._offered.add(transfer_id)
                self._dock.offer(
                    transfer_id, {own.key: TensorRows([images.features_of(own)]) for own in request.extras.images}
                )
            self._report(
                TransferDone(transfer_id, failure, waited_s=max(self._free_since - self._arrivals.pop(transfer_id), 0))
            )
            self._free_since = time.monotonic()
