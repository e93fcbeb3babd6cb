"""Decodes an image, and cuts it into the tiles that the vision tower reads."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from continuo.configs.model import Vision
from continuo.managers.chat.tiling import grid_of, resizes

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow reads others by running outside programs, or less safely


def open_image(data: bytes) -> Image.Image:
    """Reads only the header."""
    return Image.open(io.BytesIO(data), formats=FORMATS)


def upright_rgb(image: Image.Image) -> Image.Image:
    """As a viewer would show it: turned as its camera says, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip these, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def tiles_of(data: bytes, vision: Vision) -> NDArray[np.uint8]:
    """[tiles, side, side, 3]: the grid's, row by row, and then the whole image."""
    image, side = upright_rgb(open_image(data)), vision.tile_size
    rows, columns = grid_of(*image.size, vision)
    for size in resizes(*image.size, vision):
        image = image.resize(size, vision.resample)
    pixels = np.asarray(image)
    tiles = [pixels[y * side : (y + 1) * side, x * side : (x + 1) * side] for y in range(rows) for x in range(columns)]
    return np.stack([*tiles, np.asarray(image.resize((side, side), vision.resample))])
