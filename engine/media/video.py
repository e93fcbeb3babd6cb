"""Encodes pictures: one as an image file, or many as an MP4."""

import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from continuo.managers.plugins import Picture


def image_file(picture: Picture, form: str, quality: int) -> bytes:
    file = io.BytesIO()
    _image(picture).save(file, form, quality=quality)
    return file.getvalue()


def mp4(frames: Sequence[Picture], fps: int) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream: Any = container.add_stream("h264", fps, {"crf": "17"})
        stream.width = frames[0].width
        stream.height = frames[0].height
        stream.pix_fmt = "yuv420p"
        for picture in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(_image(picture))))  # type: ignore[no-untyped-call]
        container.mux(stream.encode(None))
    return file.getvalue()


def _image(picture: Picture) -> Image.Image:
    return Image.frombytes("RGB", (picture.width, picture.height), picture.rgb)
