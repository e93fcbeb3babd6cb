"""Decides how a checkpoint runs: on the fast path or through transformers, and whether it generates or pools."""

from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from continuo.configs.errors import BadInputError
from continuo.configs.model import ModelConfig
from continuo.engine.checkpoint.common_config import common_fields, fallback_model_config, rope_fields
from continuo.engine.checkpoint.config_check import HonouredKeys, check_config
from continuo.engine.checkpoint.pooling import has_pooling_files, read_pooling
from continuo.engine.checkpoint.quantization import stored_quantization
from continuo.engine.checkpoint.vision import vision_of
from continuo.engine.models.families import FAMILIES, WRAPPERS
from continuo.engine.models.families.base import Family, Fields, NoFastPathError

_GENERATING_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class ModelOverrides(NamedTuple):
    """The settings that change how a checkpoint is read."""

    runner: str = "auto"
    model_impl: str = "auto"


def read_model_config(folder: Path, config: Any, overrides: ModelOverrides) -> ModelConfig:
    """Turns transformers' config into ours, or raises `BadInputError` if neither path can run the model."""
    dtype: Any = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    fields: Fields = {
        "stored_dtype": dtype if dtype in ("float32", "float16") else "bfloat16",
        "stored_quantization": stored_quantization(_quantization_config(config)),
        "tied_embeddings": bool(getattr(config, "tie_word_embeddings", False)),
    }
    try:
        model_config = _choose_path(folder, config, fields, overrides.model_impl)
        return _with_task(folder, config, model_config, overrides.runner)
    except Exception as error:  # a config can lack or mistype anything, and transformers raises many types
        raise BadInputError(f"the architecture {_architecture(config)} is not supported: {error}") from None


def _choose_path(folder: Path, config: Any, fields: Fields, model_impl: str) -> ModelConfig:
    if model_impl == "transformers":
        return _transformers_model_config(config, fields, "--model-impl is transformers")
    try:
        return _fast_path_model_config(folder, config, fields)
    except NoFastPathError as error:
        return _transformers_model_config(config, fields, str(error))


def _architecture(config: Any) -> str:
    return str((config.architectures or [config.model_type])[0])


def _quantization_config(config: Any) -> Any:
    outer = getattr(config, "quantization_config", None)
    return outer or getattr(config.get_text_config(), "quantization_config", None)


def _fast_path_model_config(folder: Path, config: Any, fields: Fields) -> ModelConfig:
    wrapper = WRAPPERS.get(config.model_type)
    text = config.get_text_config() if wrapper else config
    family = FAMILIES.get(text.model_type)
    if not family or not (wrapper or _is_class_of(family, config)):
        raise NoFastPathError("it is none of the families on the fast path")
    honoured = HonouredKeys(text, family.keys)
    sizes = common_fields(honoured) | family.fields(honoured) | fields | {"family": text.model_type}
    if hasattr(honoured, "rope_parameters"):
        sizes |= rope_fields(text, sizes["head_dim"])
    if wrapper:
        check_config(config, wrapper.keys)
        sizes |= {"logit_scale": 1.0, "logit_cap": 0.0}  # a wrapper has a plain head of its own
    if _is_bidirectional(config):
        if any(sizes["windows"]):
            raise BadInputError("a sliding window with is_causal false is not supported")
        sizes["is_causal"] = False
    model_config = ModelConfig(**sizes)
    if model_config.experts and not 0 < model_config.experts.per_token <= model_config.experts.count:
        raise BadInputError("num_experts_per_tok must be from 1 to the number of experts")
    if not wrapper or not wrapper.takes_images:
        return model_config
    vision = vision_of(folder, config)
    return replace(model_config, vision=vision, other_parameters=vision.tower.num_parameters)


def _is_class_of(family: Family, config: Any) -> bool:
    """Tells whether the config names one of the family's classes. Another class may reuse its model_type."""
    return not config.architectures or _architecture(config).lower().startswith(family.class_prefix.lower())


def _is_bidirectional(config: Any) -> bool:
    return any(getattr(part, "is_causal", None) is False for part in (config, config.get_text_config()))


def _transformers_model_config(config: Any, fields: Fields, obstacle: str) -> ModelConfig:
    """Returns the config for the slower path. `obstacle` says why the fast path cannot run the model."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if not causal_class or causal_class not in (config.architectures or [causal_class]) or config.is_encoder_decoder:
        encoders = ", ".join(name for name, family in FAMILIES.items() if family.is_encoder)
        cause = f"{obstacle}, and it is not a causal model of transformers' own"
        raise BadInputError(f"{cause}. The encoders that run are {encoders}")
    if _is_bidirectional(config):
        raise BadInputError(f"{obstacle}, and its config has is_causal false")
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"):
        raise BadInputError(f"{obstacle}, and use_bidirectional_attention is not supported on the slower path")
    if fields["stored_quantization"]:
        raise BadInputError(f"{obstacle}, and only the fast path reads quantised checkpoints")
    return fallback_model_config(config, fields)


def _with_task(folder: Path, config: Any, model_config: ModelConfig, runner: str) -> ModelConfig:
    """Returns `model_config` as it is if the model generates, or else with its pooling."""
    is_named_as_generating = not config.architectures or _architecture(config).endswith(_GENERATING_SUFFIXES)
    has_lm_head = is_named_as_generating or not model_config.family
    generates = model_config.is_causal and has_lm_head
    if runner == "generate" and not generates:
        raise BadInputError("it cannot generate text, which --runner generate asks for")
    if generates and (runner == "generate" or (runner == "auto" and not has_pooling_files(folder))):
        return model_config
    return replace(model_config, pooling=read_pooling(folder, config, model_config, generates), vision=None)
