"""Tries again to load a model whose first load failed, as when the Hub was out of reach or a volume came late."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from continuo.configs.errors import UnavailableError
from continuo.configs.model_entry import ModelEntry
from continuo.entrypoints.hosting.hosted import HostedModel
from continuo.managers.cluster.restarts import restart_delay

logger = logging.getLogger(__name__)

# A child's back-off, with minutes for seconds: from 6 s up to 5 min. What stops a first load takes longer to mend.
_DELAY_SCALE = 60


class LoadRetries:
    """Each attempt loads a new model beside the failed one, which goes on refusing requests until the attempt ends."""

    def __init__(
        self, models: list[HostedModel], build: Callable[[ModelEntry], HostedModel], max_attempts: int
    ) -> None:
        """`models` is the catalog's own list, in which each attempt's model takes the place of the last."""
        self._models = models
        self._build = build
        self._max_attempts = max_attempts
        self._retried: set[int] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def tick(self) -> None:
        """Schedules the attempts for any model that has newly failed to load. Call it on the event loop."""
        for index, model in enumerate(self._models):
            if model.has_failed_to_load and index not in self._retried:
                self._retried.add(index)
                task = asyncio.create_task(self._retry(index))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _retry(self, index: int) -> None:
        for attempt in range(1, self._max_attempts + 1):
            await asyncio.sleep(_DELAY_SCALE * restart_delay(attempt))
            failed = self._models[index]
            model = await self._load(failed.entry)
            self._models[index] = model
            await asyncio.to_thread(failed.close)
            if not model.has_failed_to_load:
                return
            logger.warning(
                "the %s model %s failed to load again (attempt %d of %d): %s",
                model.category,
                model.name,
                attempt,
                self._max_attempts,
                model.failure,
            )

    async def _load(self, entry: ModelEntry) -> HostedModel:
        """Returns a new model once it has loaded or failed."""
        model = self._build(entry)
        try:
            with contextlib.suppress(UnavailableError):
                await model.wait_until_loaded()
        except BaseException:
            model.close()
            raise
        return model
