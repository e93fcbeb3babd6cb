"""A tiny random checkpoint of each vision family beside Idefics3, with transformers' processor for it."""

import copy
import sys
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast, ProcessorMixin

from support.checkpoints import byte_level_tokenizer, random_model, tiny_config
from support.families import CONFIGS

_TOKENS = {"image_token": "[IMG]", "boi_token": "<begin>", "eoi_token": "<end>"}
_AUDIO_TOKENS = dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<audio>")  # Gemma 4 wants them named
_IMAGE, _START, _END = range(400, 403)
_UNUSED = 410
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "patch_size": 4, "initializer_range": 0.15}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = _TOWER | {"depth": 3, "num_heads": 2, "num_position_embeddings": 25}
_QWEN = {"image_token_id": _IMAGE, "vision_start_token_id": _START, "vision_end_token_id": _END}
_QWEN |= {"video_token_id": _UNUSED}
_SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_GEMMA4_TOWER = _TOWER | _LAYERS | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 160}
_GEMMA4_TOWER |= {"pooling_kernel_size": 2, "use_clipped_linears": True, "standardize": True}
_GEMMA4 = {"image_token_id": _IMAGE, "boi_token_id": _START, "eoi_token_id": _END, "audio_config": None}
_GEMMA4 |= {"video_token_id": _UNUSED, "audio_token_id": _UNUSED, "tie_word_embeddings": True}

# By model_type: its text model and changes to that, the rest of its config, and what its template writes for an image.
VISION_CONFIGS = {
    "qwen3_vl": (
        "qwen3_vl_text",
        {"rope_parameters": _SECTIONS | {"mrope_section": [6, 3, 3]}},
        _QWEN | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}},
        "<begin>[IMG]<end>",
    ),
    "qwen3_vl_moe": (
        "qwen3_vl_moe_text",
        {},
        _QWEN | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [1]}},
        "<begin>[IMG]<end>",
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {"head_dim": 16, "rope_parameters": _SECTIONS | {"partial_rotary_factor": 0.5}},
        _QWEN | {"vision_config": _QWEN_TOWER},
        "<begin>[IMG]<end>",
    ),
    "gemma3": (
        "gemma3_text",
        {},
        {"image_token_index": _IMAGE, "boi_token_index": _START, "eoi_token_index": _END, "mm_tokens_per_image": 25}
        | {"vision_config": _TOWER | _LAYERS | {"image_size": 40}},
        "<begin>",
    ),
    "gemma4": (
        "gemma4_text",
        {"use_bidirectional_attention": "vision"},
        _GEMMA4 | {"vision_config": _GEMMA4_TOWER},
        "[IMG]",
    ),
    "mistral3": (
        "ministral3",
        {},
        {"image_token_index": _IMAGE, "multimodal_projector_bias": True, "tie_word_embeddings": False}
        | {"vision_config": _TOWER | _LAYERS | {"model_type": "pixtral", "hidden_act": "silu"}},
        "[IMG]",
    ),
}


def _template(image):
    return (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
    )


def _classes(package, name, image_package=None, image_name=None):
    """Returns a processor's class and its image processor's.

    Some processors import a function from the module that needs torchvision. Pillow's module has it too, and stands in.
    """
    image_package = image_package or package
    pillow = import_module(f"transformers.models.{image_package}.image_processing_pil_{image_package}")
    if not find_spec("torchvision"):
        sys.modules.setdefault(pillow.__name__.replace("_pil_", "_"), pillow)
    processing = import_module(f"transformers.models.{package}.processing_{package}")
    return getattr(processing, f"{name}Processor"), getattr(pillow, f"{image_name or name}ImageProcessorPil")


def _processor(model_type, tokenizer, template):
    common = {"tokenizer": tokenizer, "chat_template": template}
    if model_type.startswith("qwen"):
        processor, images = _classes("qwen3_vl", "Qwen3VL", "qwen2_vl", "Qwen2VL")
        return processor(images(patch_size=4, size={"shortest_edge": 16**2, "longest_edge": 56**2}), **common)
    if model_type == "gemma3":
        processor, images = _classes("gemma3", "Gemma3")
        return processor(images(size={"height": 40, "width": 40}), image_seq_length=25, **common)
    if model_type == "gemma4":
        processor, images = _classes("gemma4", "Gemma4")
        return processor(
            None, images(patch_size=4, max_soft_tokens=70, pooling_kernel_size=2), video_processor=None, **common
        )
    processor, images = _classes("pixtral", "Pixtral")
    ends = {"image_break_token": "<begin>", "image_end_token": "<end>"}
    return processor(images(size={"longest_edge": 56}), patch_size=4, spatial_merge_size=2, **ends, **common)


def make_vision_family(folder, model_type, **sizes):
    """Saves a checkpoint, and returns its model and its processor. A token has 8 pixels a side."""
    text_type, text_changes, options, image_text = VISION_CONFIGS[model_type]
    text = tiny_config(text_type, **CONFIGS[text_type] | text_changes | sizes)
    config = AutoConfig.for_model(model_type, text_config=text.to_dict(), **copy.deepcopy(options))
    if model_type.startswith("qwen"):
        config.vision_config.out_hidden_size = text.hidden_size
    config.initializer_range = text.initializer_range
    torch.manual_seed(0)
    model = random_model(config, AutoModelForImageTextToText)
    for name, tensor in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):  # tight enough to matter
            tensor.fill_((1 + torch.rand(())) * (-1 if name.endswith("min") else 1))
        elif name.endswith(("mm_input_projection_weight", "position_embedding_table")):  # these start as constants
            tensor.normal_(0, 0.2)
    model.save_pretrained(folder)

    inner = Tokenizer.from_str(byte_level_tokenizer().to_str())
    inner.add_tokens([f"<filler {index}>" for index in range(inner.get_vocab_size(), _IMAGE)])
    inner.add_special_tokens(list(_TOKENS.values()))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, extra_special_tokens=_TOKENS | _AUDIO_TOKENS, **special)
    assert tokenizer.convert_tokens_to_ids(list(_TOKENS.values())) == [_IMAGE, _START, _END]
    # The processors for video need torchvision, so they are left out.
    with mock.patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        processor = _processor(model_type, tokenizer, _template(image_text))
    with mock.patch.object(type(processor), "get_attributes", return_value=["image_processor", "tokenizer"]):
        processor.save_pretrained(folder)
    return model, processor
