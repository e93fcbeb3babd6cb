"""Video jobs. They run whether or not their client waits, and their files are kept in memory."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field

from continuo.configs.errors import EngineError, InvalidRequestError
from continuo.configs.logs import shorten_ids
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.entrypoints.protocols.errors import api_error
from continuo.managers.plugins import DiffusionRequest, Picture, Progress

logger = logging.getLogger(__name__)

_MAX_FINISHED = 1024
_DENOISING_PERCENT = 90  # of a job's progress


@dataclass(eq=False)
class Video:
    """One job, with its progress and its file."""

    model: str
    request: DiffusionRequest
    fps: int
    owner: bytes
    list_secret: str  # the maker's cookie. Many clients may share a key, so listing needs this too
    id: str = field(default_factory=lambda: f"video_{uuid.uuid4().hex}")
    created_at: int = field(default_factory=lambda: int(time.time()))
    completed_at: int | None = None
    status: str = "queued"
    progress: int = 0
    size: tuple[int, int] | None = None
    error: tuple[str, str] | None = None  # a code and a message
    file: bytes = b""
    task: asyncio.Task[None] | None = None


class Videos:
    """Starts video jobs, and keeps them by id."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.jobs: dict[str, Video] = {}  # oldest first

    def begin(self, model: str, request: DiffusionRequest, fps: int, owner: bytes, list_secret: str) -> Video:
        """Admits a job and starts it. It holds its place in the queue until it ends."""
        hosted = self._catalog.model_for("diffusion", model, request)
        hosted.refuse_if_failed()
        video = Video(hosted.name, request, fps, owner, list_secret, size=request.size)
        admission = contextlib.ExitStack()
        admission.enter_context(self._catalog.admission.admit(1))
        self.jobs[video.id] = video
        video.task = asyncio.create_task(self._make(video))
        video.task.add_done_callback(lambda _: admission.close())
        return video

    def find(self, video_id: str, owner: bytes) -> Video:
        """Returns a job. Another owner's is reported as not found."""
        video = self.jobs.get(video_id)
        if video is None or video.owner != owner:
            message = (
                f"there is no video {video_id[:100]!r}; it may have been made with another API key, "
                "or dropped (--video-store-bytes)"
            )
            raise InvalidRequestError(message, "video_id", "video_not_found")
        return video

    def listed(self, owner: bytes, list_secrets: Collection[str]) -> list[Video]:
        """Returns one client's videos, oldest first."""
        return [video for video in self.jobs.values() if video.owner == owner and video.list_secret in list_secrets]

    def cancel(self, video: Video) -> None:
        if video.task and not video.completed_at:
            video.task.cancel()
            self._end(video, ("cancelled", "the job was cancelled"))

    async def _make(self, video: Video) -> None:
        from continuo.engine.media.video import mp4

        try:
            frames = await self._generate_frames(video)
            video.file = await asyncio.to_thread(mp4, frames, video.fps)
            video.size = (frames[0].width, frames[0].height)
            video.progress = 100
            self._end(video, None)
        except InvalidRequestError as error:
            self._end(video, ("invalid_request", api_error(error).message))
        except EngineError as error:
            self._end(video, ("server_error", api_error(error).message))
        except Exception as error:
            logger.exception("%s failed", shorten_ids(video.id))
            self._end(video, ("server_error", api_error(error).message))

    async def _generate_frames(self, video: Video) -> list[Picture]:
        """Runs the model, and keeps the job's status and progress up to date."""
        frames = []
        async with contextlib.aclosing(self._catalog.run_admitted("diffusion", video.model, video.request)) as replies:
            async for reply in replies:
                video.status = "in_progress"
                if isinstance(reply, Progress):
                    video.progress = min(_DENOISING_PERCENT * reply.done // max(reply.total, 1), _DENOISING_PERCENT)
                else:
                    frames.append(reply)
        return frames

    def _end(self, video: Video, error: tuple[str, str] | None) -> None:
        """Records how a job ended, and drops the oldest finished jobs until the rest fit the store."""
        video.status = "failed" if error else "completed"
        video.error = error
        video.completed_at = int(time.time())
        older = [job for job in self.jobs.values() if job.completed_at and job is not video]
        stored_bytes = len(video.file) + sum(len(job.file) for job in older)
        while older and (stored_bytes > self._catalog.settings.video_store_bytes or len(older) >= _MAX_FINISHED):
            oldest = older.pop(0)
            del self.jobs[oldest.id]
            stored_bytes -= len(oldest.file)
