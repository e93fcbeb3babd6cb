"""Encodes pictures: one as an image file, or many as an MP4."""

import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from continuo.managers.plugins import Picture


def image_file(picture: Picture, form: str, quality: int) -> bytes:
    _image(picture).save(file := io.BytesIO(), form, quality=quality)
    return file.getvalue()


def mp4(frames: Sequence[Picture], fps: int) -> bytes:
    import av

    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream: Any = container.add_stream("h264", fps, {"crf": "17"})
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, "yuv420p"
        for picture in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(_image(picture))))  # type: ignore[no-untyped-call]
        container.mux(stream.encode(None))
    return file.getvalue()


def _image(picture: Picture) -> Image.Image:
    return Image.frombytes("RGB", (picture.width, picture.height), picture.rgb)
