"""Every key of the image processor's config has a fate."""

import json
import re

import pytest
from transformers import AutoModelForImageTextToText, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import SmolVLMProcessor

from continuo.engine.checkpoint.vision.idefics3 import IDEFICS3
from support.checkpoints import edit_json
from support.engines import inline
from support.options import GREEDY, parameter_names
from support.vision import ask, largest_error, make_vision_checkpoint, picture


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    return folder, make_vision_checkpoint(folder)


def save_processor(model, **changes):
    folder, processor = model
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    processor.image_processor = Idefics3ImageProcessorPil(**sizes | changes)
    processor.save_pretrained(folder)


def test_every_key_of_transformers_has_a_fate():
    for kind in (Idefics3ImageProcessorPil, SmolVLMImageProcessorPil):
        assert {*kind.valid_kwargs.__annotations__, *kind().to_dict()} - set(IDEFICS3.image_keys) == set()
    for kind in (Idefics3Processor, SmolVLMProcessor):
        assert parameter_names(kind.__init__) - set(IDEFICS3.keys) == {"tokenizer"}


@pytest.mark.parametrize(
    "changes",
    [
        {"rescale_factor": 0.01, "image_mean": 0.3, "image_std": [0.4, 0.5, 0.9], "resample": 2, "do_resize": False},
        {"do_rescale": False, "image_mean": [90, 120, 140], "image_std": 60, "do_image_splitting": False},
        {"do_normalize": False, "do_pad": False, "do_center_crop": True, "crop_size": {"height": 8, "width": 8}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_the_pixels_are_the_processors(model, changes):
    save_processor(model, **changes)
    folder, processor = model
    chat = ask(picture(50, 40), "what is it?")
    with inline(folder, dtype="float32", kv_cache_tokens=1024) as engine:
        (result,) = engine.chat([chat], GREEDY)
    oracle = AutoModelForImageTextToText.from_pretrained(folder).eval()
    assert largest_error(oracle, processor, chat, result) < 1e-3


def refusal_of_an_image(folder):
    """The model still serves text."""
    with inline(folder, kv_cache_tokens=1024) as engine:
        assert engine.generate("Hi", GREEDY)[0].token_ids
        with pytest.raises(ValueError, match="takes only text") as refusal:
            engine.chat(ask(picture(9, 9)), GREEDY)
    return str(refusal.value)


def test_what_cannot_be_honoured_is_refused_by_name(model, caplog):
    path = model[0] / "processor_config.json"
    cases = {"size": {"height": 64, "width": 64}, "image_processor_type": "CLIPImageProcessor", "do_mirror": True}
    for name, value in cases.items():
        save_processor(model)
        edit_json(path, image_processor=json.loads(path.read_text())["image_processor"] | {name: value})
        assert re.search(f"{name} (is not supported|must have)", refusal_of_an_image(model[0]))
    save_processor(model)
    edit_json(path, image_seq_len=9)
    assert "image_seq_len is 9" in refusal_of_an_image(model[0])
    assert "image_seq_len is 9" in caplog.text
