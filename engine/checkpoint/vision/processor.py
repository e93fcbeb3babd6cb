"""Reads the files of a checkpoint's processor, and the settings that every family's has."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from continuo.configs.errors import BadInputError
from continuo.configs.fates import Fates, check_keys, no_effect, refused
from continuo.configs.files import read_json
from continuo.configs.model import Vision
from continuo.engine.checkpoint.listing import read_optional_json
from continuo.engine.models.families.keys import NO_VIDEO_OR_AUDIO, honoured

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # as Pillow numbers its filters
HALVES = {"image_mean": 0.5, "image_std": 0.5}
CLIP_COLOURS = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
NOT_READ = no_effect("this model's processor does not read it")
_NAMES_A_CLASS = no_effect("it names a class, and the model_type chooses ours")
_EVERY_PROCESSOR = {
    **honoured("image_processor", "chat_template"),
    **dict.fromkeys(["processor_class", "auto_map"], _NAMES_A_CLASS),
    "video_processor": NO_VIDEO_OR_AUDIO,
}
_EVERY_IMAGE_PROCESSOR = {
    **honoured("size", "resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
    **dict.fromkeys(["processor_class", "_processor_class", "auto_map"], _NAMES_A_CLASS),
    **dict.fromkeys(["do_pad", "pad_size"], no_effect("the tower ignores padding")),
    **dict.fromkeys(["do_center_crop", "crop_size", "default_to_square", "image_seq_length"], NOT_READ),
    **dict.fromkeys(
        ["data_format", "input_data_format", "device", "return_tensors", "disable_grouping"],
        no_effect("it chooses how transformers holds the same pixels"),
    ),
    "do_convert_rgb": no_effect("the tower takes only RGB"),
    "do_resize": refused("images must be scaled", unless=(True,)),
}


class Processor(NamedTuple):
    """The values in a processor's files, with its defaults for those that are missing or null."""

    values: dict[str, Any]
    images: dict[str, Any]  # its image processor's

    def pixel_fields(self) -> dict[str, Any]:
        """Returns `Vision`'s filter, mean and deviation, for pixels from 0 to 1. Any rescaling is folded in."""
        images = self.images
        brightest = 255 * images.get("rescale_factor", 1 / 255) if images.get("do_rescale", True) else 255

        def channels(name: str, neutral: float) -> tuple[float, ...]:
            given = images[name] if images.get("do_normalize", True) else neutral
            values = given if isinstance(given, list | tuple) else [given] * 3
            if len(values) != 3:
                raise BadInputError(f"the image processor's {name} must have one value or three")
            return tuple(value / brightest for value in values)

        return {
            "resample": images["resample"],
            "mean": channels("image_mean", 0.0),
            "deviation": channels("image_std", 1.0),
        }

    def size(self, name: str) -> int:
        """Returns one of the numbers in the image processor's `size`."""
        size = self.images["size"]
        if not isinstance(size, dict) or not size.get(name):
            raise BadInputError(f"the image processor's size must have a {name}, and it is {size}")
        return int(size[name])

    def require(self, **wanted: object) -> None:
        """Checks that the processor agrees with the model. Of its two files, the outer one counts."""
        stated = self.images | self.values
        for name, value in wanted.items():
            if stated[name] != value:
                raise BadInputError(f"the processor's {name} is {stated[name]}, but the model needs {value}")


class VisionFamily(NamedTuple):
    """How to read one family's vision."""

    class_prefixes: tuple[str, ...]  # of its image processors
    own_keys: Fates  # for the processor's keys that not every family has
    own_image_keys: Fates
    defaults: Mapping[str, Any]  # of the image processor
    read: Callable[[Any, Processor], Vision]  # takes transformers' config of the whole model

    @property
    def keys(self) -> Fates:
        return {**_EVERY_PROCESSOR, **self.own_keys}

    @property
    def image_keys(self) -> Fates:
        classes = tuple(f"{name}ImageProcessor{kind}" for name in self.class_prefixes for kind in ("", "Fast", "Pil"))
        kind = refused(f"it must be {classes[0]}", unless=classes)
        return {**_EVERY_IMAGE_PROCESSOR, **self.own_image_keys, "image_processor_type": kind}


def read_processor(folder: Path, family: VisionFamily, overrides: Mapping[str, Any]) -> Processor:
    """Reads a processor's files, and applies --mm-processor-kwargs."""
    path = folder / "processor_config.json"
    values = read_optional_json(path)
    check_keys(values, family.keys, path.name, unlisted=refused())
    images = values.get("image_processor")
    if not images:
        path = folder / "preprocessor_config.json"
        if not path.exists():
            raise BadInputError(f"the checkpoint has no {path.name}")
        images = read_json(path)
    check_keys(images, family.image_keys, path.name, unlisted=refused())
    for name in overrides:
        if name not in family.image_keys or family.image_keys[name].kind != "honoured":
            raise BadInputError(f"this model's image processor has no {name}")
    return Processor(_without_nulls(values), {**family.defaults, **_without_nulls(images), **overrides})


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_nulls(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if value is not None
    }
