"""Tells a JPEG that lacks only its end marker from one that has lost pixels."""

import io
import re

from PIL import Image

_END_MARKER = b"\xff\xd9"
_SCAN_START = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")  # with its header's length, for one to four components
_COEFFICIENTS = 64
_FILLERS = (b"\x00" * 64, b"\xaa" * 64, b"\xfe" * 64)


def decode_unterminated(data: bytes) -> Image.Image | None:
    """Returns the image only if what follows the file's last byte changes no pixel.

    Given only an end marker, libjpeg would paint whatever is missing grey, and report success.
    """
    header = _open(data)
    data = data.removesuffix(_END_MARKER[:1])
    is_progressive = bool(header.info.get("progressive"))
    if is_progressive and not _has_every_scan(data, len(header.getbands())):
        return None
    # A sequential decoder stops at its last row. A progressive one shows nothing before the marker.
    trailer = _END_MARKER if is_progressive else b""
    try:
        image = _open(data + _FILLERS[0] + trailer)
        pixels = image.tobytes()
        is_complete = all(_open(data + filler + trailer).tobytes() == pixels for filler in _FILLERS[1:])
    except OSError:
        return None
    return image if is_complete else None


def _open(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=["JPEG"])


def _has_every_scan(data: bytes, num_components: int) -> bool:
    """Returns whether a progressive file has begun a scan for the lowest bit of every coefficient."""
    finished: set[tuple[int, int]] = set()
    for found in _SCAN_START.finditer(data):
        length = found[0][-1] - 2
        header = data[found.end() : found.end() + length]
        if len(header) < length:
            return False
        first, last, bits = header[-3:]
        is_sequential = first == 0 and last > 0  # such a scan belongs to an embedded thumbnail
        if bits & 0xF == 0 and not is_sequential:
            indices = range(first, min(last + 1, _COEFFICIENTS))
            finished.update((component, index) for component in header[1:-3:2] for index in indices)
    return len(finished) >= num_components * _COEFFICIENTS
