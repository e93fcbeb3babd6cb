"""The text that stands for an image in each family's prompts."""

from collections.abc import Callable
from typing import NamedTuple

from tokenizers import Tokenizer

from continuo.configs.model import Vision
from continuo.configs.vision import Gemma3Design, Gemma4Design, Idefics3Design, PixtralDesign, QwenDesign
from continuo.managers.vision.geometry import Geometry

_AROUND_TILE = "<fake_token_around_image>"
_WHOLE_IMAGE = "<global-img>"


class Placeholders(NamedTuple):
    marker: str  # a template writes it once for each image
    expand: Callable[[Geometry], str]  # gives the text that replaces the marker
    control_tokens: tuple[str, ...]
    frame: tuple[str, str] = ("", "")  # what the model's own template writes around the marker
    needs_parts: bool = False  # its template reads a message only as a list of parts, even one with no image

    @property
    def framed_marker(self) -> str:
        return self.marker.join(self.frame)


def placeholders_of(vision: Vision, tokenizer: Tokenizer) -> Placeholders:
    """Returns a model's placeholders. Raises `ValueError` if the tokenizer lacks one of their tokens."""
    added = tokenizer.get_added_tokens_decoder()

    def text_of(token_id: int) -> str:
        if token_id not in added:
            raise ValueError(f"the tokenizer has no added token {token_id}, which the config names for images")
        return str(added[token_id].content)

    image = text_of(vision.token_id)
    design = vision.design
    if isinstance(design, Idefics3Design):
        tokens = (image, _AROUND_TILE, _WHOLE_IMAGE)
        return Placeholders(image, lambda geometry: _tiles(image, geometry), tokens, needs_parts=True)
    if isinstance(design, PixtralDesign):
        tokens = (image, design.row_end_token, design.end_token)
        return Placeholders(image, lambda geometry: _rows(*tokens, geometry), tokens)

    start = text_of(design.start_token_id)
    end = text_of(design.end_token_id)
    tokens = (image, start, end)
    match design:
        case QwenDesign():
            return Placeholders(image, lambda geometry: image * geometry.num_tokens, tokens, frame=(start, end))
        case Gemma3Design():
            return Placeholders(start, lambda geometry: f"\n\n{start}{image * geometry.num_tokens}{end}\n\n", tokens)
        case Gemma4Design():
            return Placeholders(image, lambda geometry: start + image * geometry.num_tokens + end, tokens)


def _tiles(image: str, geometry: Geometry) -> str:
    """Returns Idefics3's text: the tiles row by row, and then the whole image."""
    tile = image * (geometry.rows * geometry.columns)
    pieces = []
    for row in range(1, geometry.tile_rows + 1):
        pieces += [f"{_AROUND_TILE}<row_{row}_col_{column}>{tile}" for column in range(1, geometry.tile_columns + 1)]
        pieces.append("\n")
    if geometry.tile_rows:
        pieces.append("\n")
    return "".join([*pieces, _AROUND_TILE, _WHOLE_IMAGE, tile, _AROUND_TILE])


def _rows(image: str, row_end: str, end: str, geometry: Geometry) -> str:
    return row_end.join([image * geometry.columns] * geometry.rows) + end
