"""Image files of every form give the pixels that transformers reads, or are refused as damaged."""

import base64
import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from continuo.engine.images.pixels import decode
from continuo.engine.images.sources import ImageReader
from support.vision import data_url, file_of, picture

PICTURE = picture(37, 21)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # about the junk in the files


def seen(source):
    """Returns the pixels that reach a worker."""
    read = ImageReader((), 10_000)(data_url(source) if isinstance(source, bytes) else source)
    image = decode(read.data)
    assert image.size == (read.width, read.height)
    return np.asarray(image)


def seen_by_transformers(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))  # as its load_image does
    unchanged = {"do_resize": False, "do_rescale": False, "do_normalize": False, "do_image_splitting": False}
    processor = Idefics3ImageProcessorPil(**unchanged)
    return np.asarray(processor.convert_to_rgb(image))


def exif_of(*entries):
    """Returns EXIF data. Each entry is a tag, a type, a count and four bytes."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


def with_alpha(mode):
    image = PICTURE.convert(mode)
    image.putalpha(picture(*PICTURE.size, seed=1).convert("L"))
    return image


FORMS = {
    "grey": file_of(PICTURE.convert("L")),
    "one bit": file_of(PICTURE.convert("1")),
    "alpha": file_of(with_alpha("RGBA")),
    "grey alpha": file_of(with_alpha("LA")),
    "webp alpha": file_of(with_alpha("RGBA"), "WEBP"),
    "palette alpha": file_of(with_alpha("RGBA").quantize(32)),
    "colour key": file_of(PICTURE, transparency=PICTURE.getpixel((3, 3))),
    "gif": file_of(PICTURE.quantize(8), "GIF", transparency=2),
    "animation": file_of(PICTURE, "GIF", save_all=True, append_images=[picture(37, 21, 2)]),
    "cmyk": file_of(PICTURE.convert("CMYK"), "JPEG"),
    "bmp": file_of(PICTURE, "BMP"),
    **{
        f"{form} turn {turn}": file_of(PICTURE, form, exif=exif_of((0x112, 3, 1, bytes([turn]))))
        for form, turns in {"JPEG": range(10), "PNG": [6], "WEBP": [8]}.items()
        for turn in turns
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_transformers_pixels(form):
    clear = file_of(Image.new("RGBA", PICTURE.size), "PNG")
    if Image.open(io.BytesIO(FORMS[form])).has_transparency_data and not np.any(seen_by_transformers(clear)):
        pytest.skip("this version of transformers drops transparency, where later ones put the image on white")
    wanted = seen_by_transformers(FORMS[form])
    np.testing.assert_array_equal(seen(FORMS[form]), wanted)
    np.testing.assert_array_equal(seen(Image.open(io.BytesIO(FORMS[form]))), wanted)


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode])
def test_base64_may_have_line_breaks_and_either_alphabet(encode):
    data = file_of(PICTURE)
    assert ImageReader((), 10_000)("data:image/png;base64," + encode(data).decode()).data == data


@pytest.mark.parametrize("extra", [b"", b"\0", b"\0\0"])
def test_base64_may_lack_its_padding(extra):
    data = file_of(PICTURE) + extra
    assert ImageReader((), 10_000)("data:image/png;base64," + base64.b64encode(data).decode().rstrip("=")).data == data


def test_base64_of_an_impossible_length_is_refused():
    with pytest.raises(ValueError, match="its base64 is not valid"):
        seen("data:image/png;base64,YWJjZ")


def test_sixteen_bits_are_scaled_and_keep_their_transparency():
    image = Image.fromarray(np.array([[0, 0x4000, 0x4001, 0xFFFF]], np.uint16))
    assert seen(file_of(image))[0, :, 0].tolist() == [0, 64, 64, 255]
    assert seen(file_of(image, transparency=0x4001))[0, :, 0].tolist() == [0, 64, 255, 255]


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("junk", [b"not exif at all", b"II*\0", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\xff\xff"])
def test_junk_exif_is_passed_over(form, junk):
    np.testing.assert_array_equal(seen(file_of(PICTURE, form, exif=b"Exif\0\0" + junk)), seen(file_of(PICTURE, form)))


def test_a_resolution_unit_stored_as_text_does_not_stop_the_turn():
    exif = exif_of((0x112, 3, 1, b"\x06"), (0x128, 2, 3, b"in"))
    upright = np.rot90(seen(file_of(PICTURE, "JPEG")), -1)
    np.testing.assert_array_equal(seen(file_of(PICTURE, "JPEG", exif=exif)), upright)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(mode, options):
    data = file_of(PICTURE.convert(mode), "JPEG", **options)
    for missing in (1, 2):
        np.testing.assert_array_equal(seen(data[:-missing]), seen(data))
    for length in range(data.index(b"\xff\xda"), len(data) - 3):
        with pytest.raises(ValueError, match=r"damaged|not in one of the formats"):
            seen(data[:length])
