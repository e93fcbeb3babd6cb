"""How Idefics3 scales an image and cuts it into tiles, and the text that stands for them in a prompt."""

from continuo.configs.model import Vision

IMAGE_TOKEN = "<image>"
_AROUND = "<fake_token_around_image>"
_WHOLE = "<global-img>"
IMAGE_TOKENS = (IMAGE_TOKEN, _AROUND, _WHOLE)
_LONGEST_EVER = 4096


def resizes(width: int, height: int, vision: Vision) -> list[tuple[int, int]]:
    """Returns the sizes that an image is scaled to, in turn. The roundings are those of the model's training."""
    steps = [(width, height)]
    if vision.longest_edge:
        steps.append(_scaled(*steps[-1], vision.longest_edge, 2))
        if max(steps[-1]) > _LONGEST_EVER:
            steps[-1] = _scaled(*steps[-1], _LONGEST_EVER, 1)
    if vision.splits:
        longest = _rounded_up(max(steps[-1]), vision.tile_size)
        steps.append(_scaled(*steps[-1], longest, vision.tile_size))
    return steps[1:]


def _scaled(width: int, height: int, longest: int, step: int) -> tuple[int, int]:
    """Scales the longer side to `longest`. The shorter is rounded down, and then up to a multiple of `step`."""
    other = int(longest / (width / height) if width >= height else longest * (width / height))
    other = max(1, _rounded_up(other, step))
    return (longest, other) if width >= height else (other, longest)


def _rounded_up(length: int, step: int) -> int:
    return length + -length % step


def grid_of(width: int, height: int, vision: Vision) -> tuple[int, int]:
    """Returns the rows and columns of tiles, or (0, 0) if the whole image is the only tile."""
    if not vision.splits:
        return 0, 0
    columns, rows = (length // vision.tile_size for length in resizes(width, height, vision)[-1])
    return (rows, columns) if rows * columns > 1 else (0, 0)


def placeholder(rows: int, columns: int, vision: Vision) -> str:
    """Returns the text that stands for an image: its tiles row by row, and then the whole image."""
    tile = IMAGE_TOKEN * vision.tokens_per_tile
    pieces = []
    for row in range(1, rows + 1):
        pieces += [f"{_AROUND}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1)]
        pieces.append("\n")
    if rows:
        pieces.append("\n")
    return "".join([*pieces, _AROUND, _WHOLE, tile, _AROUND])
