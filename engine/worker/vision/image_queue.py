"""Holds requests while their images are encoded, a layer at a time between the decoder's steps."""

import concurrent.futures
import logging
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from continuo.configs.limits import IDLE_WAIT_S
from continuo.configs.model import Vision
from continuo.engine.images.pixels import tiles_of
from continuo.engine.models.vision.idefics3 import VisionTower
from continuo.engine.worker.rank_group import RankGroup
from continuo.engine.worker.runner.host_device_copy import upload
from continuo.engine.worker.vision.encoder_cache import EncoderCache
from continuo.managers.messages import Choice, Image, Request

logger = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Held:
    request: Request
    choices: dict[int, Choice]  # those not aborted
    work: Iterator[None] | None = None


class ImageQueue:
    def __init__(self, tower: VisionTower, vision: Vision, device: torch.device, peers: RankGroup) -> None:
        self._tower, self._vision, self._device, self._peers = tower, vision, device, peers
        self._queue: deque[_Held] = deque()
        self._held: dict[int, _Held] = {}  # by sequence id
        self.cache = EncoderCache()
        self._needs: dict[int, list[bytes]] = {}  # by sequence id, from when its encoding begins
        self._is_idle = True
        self._cutter = concurrent.futures.ThreadPoolExecutor(1, "continuo-images")

    @property
    def has_work(self) -> bool:
        return bool(self._held)

    def features_of(self, image: Image) -> Tensor:
        return self.cache[image.key]

    def add(self, request: Request) -> None:
        held = _Held(request, {choice.sequence_id: choice for choice in request.choices})
        self._held |= dict.fromkeys(held.choices, held)
        is_known = all(image.key in self.cache for image in request.extras.images)
        if is_known:  # it need not wait for others' images
            self._begin(held)
        self._queue.insert(0 if is_known else len(self._queue), held)

    def take(self, sequence_id: int) -> Request | None:
        """For a sequence that is aborted while it is here."""
        if held := self._held.pop(sequence_id, None):
            return replace(held.request, choices=[held.choices.pop(sequence_id)])
        return None

    def release(self, sequence_id: int) -> None:
        if sequence_id in self._needs and sequence_id not in self._held:
            self.cache.unpin(self._needs.pop(sequence_id))

    def advance(self, is_idle: bool) -> Iterator[tuple[Request, str | None]]:
        """Does a little encoding. Yields the requests that are ready, each with the cause if it has failed."""
        self._is_idle = is_idle
        while self._queue:
            held, failure = self._queue[0], None
            if held.choices and held.work is None:
                if not self.cache.make_room() and not is_idle:
                    return  # running sequences hold the whole cache
                self._begin(held)
            try:
                if held.choices and held.work and next(held.work, True) is None:
                    return
            except (OSError, ValueError, MemoryError) as error:
                failure = f"an image could not be encoded: {error}"
            self._queue.popleft()
            for sequence_id in held.choices:
                del self._held[sequence_id]
            if held.choices:
                extras = held.request.extras
                extras = replace(extras, images=tuple(replace(image, data=b"") for image in extras.images))
                yield replace(held.request, choices=list(held.choices.values()), extras=extras), failure

    def _begin(self, held: _Held) -> None:
        keys = [image.key for image in held.request.extras.images]
        for sequence_id in held.choices:
            self.cache.unpin(self._needs.get(sequence_id, ()))  # an id can be back already, after a recovery
            self._needs[sequence_id] = keys
            self.cache.pin(keys)
        held.work = self._encode_all(held.request)

    def _encode_all(self, request: Request) -> Iterator[None]:
        for image in request.extras.images:
            if image.key not in self.cache:
                self.cache.add(image.key, (yield from self._encode(image, request.extras.adapter)))

    def _encode(self, image: Image, adapter: int) -> Generator[None, None, Tensor]:
        cutting = self._cutter.submit(tiles_of, image.data, self._vision)
        while not all(self._peers.exchange(bool(concurrent.futures.wait([cutting], IDLE_WAIT_S * self._is_idle).done))):
            yield
        parts = []
        for tiles in torch.split(upload(cutting.result(), self._device), self._tower.tiles_at_once):
            parts.append((yield from self._tower.encode(tiles, adapter)))
        logger.debug("encoded an image of %d tiles", len(cutting.result()))
        return torch.cat(parts)
