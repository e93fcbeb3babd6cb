"""Decodes an image, and cuts it into the tiles that the vision tower reads."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from continuo.configs.model import Vision
from continuo.engine.images.jpeg import decode_unterminated
from continuo.managers.vision.geometry import geometry_of

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow reads others by running outside programs, or less safely
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(data: bytes) -> Image.Image:
    """Opens an image file, reading only its header."""
    return Image.open(io.BytesIO(data), formats=FORMATS)


def decode(data: bytes) -> Image.Image:
    """Returns a file's pixels, upright and in RGB."""
    image = open_image(data)
    try:
        image.load()
    except OSError:
        whole = decode_unterminated(data) if image.format in ("JPEG", "MPO") else None
        if whole is None:
            raise
        image = whole
    return upright_rgb(image)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Returns an image as a viewer would show it: turned as its camera says, and on white where it is transparent."""
    image.load()  # a PNG's metadata may follow its pixels
    turn = _turn_of(image)
    if image.mode.startswith("I;16"):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # so that a copy which is saved is not turned again
    return image if turn is None else image.transpose(turn)


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Returns the turn that EXIF asks for. Pillow's `exif_transpose` also rewrites other tags, and fails on some."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow's parser raises errors of many types on junk
        return None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey, which Pillow's conversion would clip to white."""
    values = np.asarray(image)
    grey = Image.fromarray((values >> 8).astype(np.uint8))
    transparent = image.info.get("transparency")
    if transparent is not None:
        grey.putalpha(Image.fromarray(values != transparent))
    return grey


def tiles_of(data: bytes, vision: Vision) -> NDArray[np.uint8]:
    """Returns [tiles, height, width, 3]: any tiles row by row, and then the whole image."""
    image = decode(data)
    geometry = geometry_of(*image.size, vision)
    for size in geometry.earlier_sizes:
        image = image.resize(size, vision.resample)
    width, height = geometry.size
    tiles = [
        image.crop((column * width, row * height, (column + 1) * width, (row + 1) * height))
        for row in range(geometry.tile_rows)
        for column in range(geometry.tile_columns)
    ]
    return np.stack([np.asarray(tile) for tile in (*tiles, image.resize(geometry.size, vision.resample))])
