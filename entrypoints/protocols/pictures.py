"""OpenAI's bodies for images and videos, with diffusers' names for what OpenAI has no field for."""

import math
import re
import secrets
from typing import Annotated, ClassVar, Literal

import msgspec

from continuo.configs.errors import InvalidRequestError
from continuo.configs.fates import Fates
from continuo.entrypoints.protocols.bodies import Body
from continuo.entrypoints.protocols.media_fates import IMAGE_FATES, VIDEO_FATES
from continuo.managers.plugins import DiffusionRequest
from continuo.managers.validation import Fields

_MAX_PROMPT_LENGTH = 32_000
_MAX_SIDE = 2048
_MAX_PIXELS = 1 << 28  # in all of a video's frames
_FRAMES_STEP = 4  # video models take one frame more than a multiple of this
_Side = Annotated[int, msgspec.Meta(ge=1, le=_MAX_SIDE)]


class _DiffusionBody(Body, kw_only=True):
    prompt: str
    size: str = "auto"
    width: _Side | None = None
    height: _Side | None = None
    negative_prompt: str = ""
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] | None = None
    num_inference_steps: Annotated[int, msgspec.Meta(ge=1, le=1000)] | None = None
    guidance_scale: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None

    def _request(self, count: int = 1, frames: int | None = None) -> DiffusionRequest:
        fields = Fields({"prompt": self.prompt, "negative_prompt": self.negative_prompt})
        size = self._size()
        if size and math.prod(size) * (frames or 1) > _MAX_PIXELS:
            raise InvalidRequestError(f"a video may have at most {_MAX_PIXELS} pixels in all its frames", "size")
        return DiffusionRequest(
            prompt=fields.text("prompt", _MAX_PROMPT_LENGTH),
            negative_prompt=fields.text("negative_prompt", _MAX_PROMPT_LENGTH) or None,
            seed=secrets.randbits(53) if self.seed is None else self.seed,  # JavaScript can read it back
            size=size,
            count=count,
            frames=frames,
            steps=self.num_inference_steps,
            guidance=self.guidance_scale,
        )

    def _size(self) -> tuple[int, int] | None:
        """Returns the width and the height. Their own fields come before `size`."""
        if self.width and self.height:
            return self.width, self.height
        if self.size == "auto":
            if self.width or self.height:
                raise InvalidRequestError("give both width and height", "height" if self.width else "width")
            return None
        found = re.fullmatch(r"([1-9][0-9]{0,3})x([1-9][0-9]{0,3})", self.size)
        if not found or max(map(int, found.groups())) > _MAX_SIDE:
            raise InvalidRequestError(f"size must be auto or WIDTHxHEIGHT, of at most {_MAX_SIDE} a side", "size")
        return self.width or int(found[1]), self.height or int(found[2])


class ImagesBody(_DiffusionBody, kw_only=True):
    fates: ClassVar[Fates] = IMAGE_FATES
    n: Annotated[int, msgspec.Meta(ge=1, le=10)] = 1
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, msgspec.Meta(ge=0, le=100)] = 95

    def request(self) -> DiffusionRequest:
        return self._request(count=self.n)


class VideoBody(_DiffusionBody, kw_only=True):
    fates: ClassVar[Fates] = VIDEO_FATES
    seconds: str | float = 4.0
    num_frames: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    fps: Annotated[int, msgspec.Meta(ge=1, le=60)] = 16

    def request(self) -> DiffusionRequest:
        given = self.seconds
        if isinstance(given, str) and re.fullmatch(r"[0-9]+(\.[0-9]+)?", given):  # OpenAI's SDK sends text
            given = float(given)
        seconds = Fields({"seconds": given}).number("seconds", 0, 0.1, 16)
        steps = max(round(seconds * self.fps / _FRAMES_STEP), 1)
        return self._request(frames=self.num_frames or _FRAMES_STEP * steps + 1)
