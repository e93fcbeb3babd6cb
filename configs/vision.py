"""What is particular to each family's way of taking images. `Vision` in model.py has what they share."""

from typing import Annotated

import msgspec

from continuo.configs.layers import Function

_Pixels = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]


class Idefics3Design(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """An image is cut into square tiles, and the whole of it makes one more."""

    tile_size: int
    longest_edge: int  # an image is scaled to this first, unless it is 0
    splits: bool  # or else the whole image is the only tile


class QwenDesign(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """An image keeps its size, within bounds on its area."""

    min_pixels: int
    max_pixels: int
    frames_per_patch: int  # the tower was built for video, so an image is repeated so many times
    deep_layers: tuple[int, ...]  # their outputs are also added to the decoder's first layers (DeepStack)
    start_token_id: int
    end_token_id: int


class Gemma3Design(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """Every image is scaled to one square."""

    image_size: int
    max_tokens: int
    start_token_id: int
    end_token_id: int


class Gemma4Design(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """An image keeps its shape, and is scaled to as many tokens as it may have."""

    max_tokens: int
    has_clamps: bool  # each linear layer has bounds for its inputs and outputs
    is_standardized: bool  # the tower's output has a stored mean and scale
    start_token_id: int
    end_token_id: int
    pad_token_id: int  # an image's tokens take its per-layer embeddings


class PixtralDesign(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """An image keeps its size, up to a longest edge. A token ends each of its rows."""

    longest_edge: int
    projector_function: Function
    has_projector_bias: bool
    row_end_token: str
    end_token: str


VisionDesign = Idefics3Design | QwenDesign | Gemma3Design | Gemma4Design | PixtralDesign


class ImageOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The value of --mm-processor-kwargs. Each field replaces the image processor's own."""

    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    max_soft_tokens: Annotated[int, msgspec.Meta(ge=1, le=2**16)] | None = None
    size: dict[str, _Pixels] | None = None
    do_image_splitting: bool | None = None


_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]


class MediaLimit(msgspec.Struct, frozen=True):
    """vLLM's longer form of a limit. Its other keys only size that engine's profiling pass."""

    count: _Count | None = None


class MediaLimits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The value of --limit-mm-per-prompt. A prompt can hold no video or audio, which is within any limit."""

    image: _Count | MediaLimit | None = None
    video: _Count | MediaLimit | None = None
    audio: _Count | MediaLimit | None = None
