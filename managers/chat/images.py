"""Takes the images out of a prompt, and later finds where their tokens lie."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from continuo.configs.errors import InvalidRequestError
from continuo.configs.model import Vision
from continuo.managers.chat.image_parts import image_source
from continuo.managers.chat.tiling import IMAGE_TOKEN, grid_of, placeholder
from continuo.managers.messages import Image, Request
from continuo.managers.needs import ImageFile, ReadImage, Steps
from continuo.managers.validation import too_long

_SOURCE_FIELDS = {"image_url": "image_url", "input_image": "image_url", "image_pil": "image_pil", "image": "image"}


class PromptImage(NamedTuple):
    """An image that has been read, and whose position among the tokens is not yet known."""

    data: bytes
    num_tokens: int


def take_images(messages: Any, image_mark: str) -> tuple[Any, list[Any]]:
    """Returns the messages with `image_mark` for each image part, and those parts' sources.

    Whatever is malformed is left as it is, for `plain_messages` to refuse.
    """
    sources: list[Any] = []

    def marked(part: Any) -> Any:
        if not isinstance(part, Mapping):
            return part
        field = _SOURCE_FIELDS.get(str(part.get("type")))
        if field is None:
            return part
        sources.append(image_source(part, field))
        return image_mark

    def without_images(message: Any) -> Any:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            return {**message, "content": [marked(part) for part in message["content"]]}
        return message

    if isinstance(messages, list | tuple):
        messages = [without_images(message) for message in messages]
    return messages, sources


def as_parts(content: str, image_mark: str) -> list[dict[str, str]]:
    """Splits a message's text into the text parts and image parts that a vision model's template reads."""
    parts = []
    for index, text in enumerate(content.split(image_mark)):
        if index > 0:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts or [{"type": "text", "text": ""}]


class ImagePlacer:
    """Gives each image its tokens in a prompt."""

    def __init__(self, vision: Vision, max_model_len: int) -> None:
        self._vision = vision
        self._max_model_len = max_model_len

    def expand(self, text: str, sources: list[Any], param: str) -> Steps[tuple[str, list[PromptImage]]]:
        """Replaces the one image token that `text` has for each source with all of that image's tokens."""
        first, *rest = text.split(IMAGE_TOKEN)
        if len(rest) != len(sources):
            cause = f"there are {len(sources)} images, and the prompt has {IMAGE_TOKEN} {len(rest)} times"
            raise InvalidRequestError(f"{cause}; beside images, that text may only mark where each goes", param)
        pieces = [first]
        images = []
        total_tokens = 0
        for number, (source, text_after) in enumerate(zip(sources, rest, strict=True), start=1):
            file = yield ReadImage(source)
            if not isinstance(file, ImageFile):
                raise InvalidRequestError(f"image {number} cannot be used: {file}", param)
            rows, columns = grid_of(file.width, file.height, self._vision)
            num_tokens = (rows * columns + 1) * self._vision.tokens_per_tile
            total_tokens += num_tokens
            if total_tokens > self._max_model_len:  # before any more are read
                raise too_long(f"{total_tokens} tokens in its first {number} images alone", self._max_model_len)
            images.append(PromptImage(file.data, num_tokens))
            pieces += [placeholder(rows, columns, self._vision), text_after]
        return "".join(pieces), images

    def without_positions(self, images: Sequence[Image], token_ids: Sequence[int]) -> list[PromptImage]:
        """Undoes `locate`, so that a session's earlier images can be located again in its next prompt."""
        image_token = self._vision.token_id
        return [PromptImage(image.data, token_ids[image.start : image.end].count(image_token)) for image in images]

    def locate(self, request: Request, images: list[PromptImage]) -> tuple[Image, ...]:
        """Returns each image with its cache key and its range in the request's prompt."""
        positions = [at for at, token_id in enumerate(request.prompt_token_ids) if token_id == self._vision.token_id]
        if len(positions) != sum(image.num_tokens for image in images):
            raise InvalidRequestError("truncate_prompt_tokens would cut an image", "truncate_prompt_tokens")
        # Features depend on the adapter, and a cache hit must tell a tenant nothing of another's images.
        scope = hashlib.sha256(f"{request.extras.adapter}:{request.cache_salt}".encode()).digest()
        located = []
        for data, num_tokens in images:
            key = hashlib.sha256(scope + data).digest()
            located.append(Image(key, data, start=positions[0], end=positions[num_tokens - 1] + 1))
            del positions[:num_tokens]
        return tuple(located)
