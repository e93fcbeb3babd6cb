"""Decides how a checkpoint runs: on the fast path or through transformers, and whether it generates or pools."""

from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from continuo.configs.errors import BadInputError
from continuo.configs.layers import StateSpec
from continuo.configs.model import ModelConfig, StoredQuantization, WeightScheme
from continuo.configs.vision import ImageOptions
from continuo.engine.checkpoint.config_check import FamilyConfig, check_config
from continuo.engine.checkpoint.gguf.index import Index, read_index
from continuo.engine.checkpoint.pooling import has_pooling_files, read_pooling
from continuo.engine.checkpoint.quantization import read_quantization
from continuo.engine.checkpoint.rope import scaled_positions
from continuo.engine.checkpoint.slower_path import auto_class, fallback_model_config
from continuo.engine.checkpoint.vision.read import with_vision
from continuo.engine.models.families import FAMILIES, WRAPPERS
from continuo.engine.models.families.base import Family, Fields, NoFastPathError

_GENERATING_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class ModelOverrides(NamedTuple):
    """The settings that change how a checkpoint is read."""

    runner: str = "auto"
    model_impl: str = "auto"
    takes_images: bool = True
    image_options: ImageOptions | None = None


def read_model_config(folder: Path, config: Any, overrides: ModelOverrides) -> ModelConfig:
    """Turns transformers' config into ours, or raises `BadInputError` if neither path can run the model."""
    dtype: Any = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    fields: Fields = {
        "stored_dtype": dtype if dtype in ("float32", "float16") else "bfloat16",
        "stored_quantization": read_quantization(folder, config),
        "tied_embeddings": bool(getattr(config, "tie_word_embeddings", False)),
    }
    index = read_index(folder)
    try:
        if index:
            model_config = _gguf_model_config(config, fields, overrides.model_impl, index)
        else:
            model_config = _choose_path(config, fields, overrides.model_impl)
        model_config = _with_task(folder, config, model_config, overrides.runner)
    except Exception as error:  # a config can lack or mistype anything, and transformers raises many types
        raise BadInputError(f"the architecture {_architecture(config)} is not supported: {error}") from None
    return with_vision(model_config, folder, config, overrides.takes_images, overrides.image_options)


def _choose_path(config: Any, fields: Fields, model_impl: str) -> ModelConfig:
    if model_impl == "transformers":
        return _transformers_model_config(config, fields, "--model-impl is transformers")
    try:
        return _fast_path_model_config(config, fields)
    except NoFastPathError as error:
        return _transformers_model_config(config, fields, str(error))


def _gguf_model_config(config: Any, fields: Fields, model_impl: str, index: Index) -> ModelConfig:
    if model_impl == "transformers":
        raise BadInputError("a GGUF model runs only on the fast path, and --model-impl is transformers")
    kept_bytes, num_floats = index.loaded_size()
    schemes = (WeightScheme(8),) if kept_bytes else ()  # which only --load-format dummy reads
    stored = {"stored_quantization": StoredQuantization("gguf", schemes), "gguf_size": (kept_bytes, num_floats)}
    return _fast_path_model_config(config, fields | stored)


def _architecture(config: Any) -> str:
    return str((config.architectures or [config.model_type])[0])


def _fast_path_model_config(config: Any, fields: Fields) -> ModelConfig:
    wrapper = WRAPPERS.get(config.model_type)
    text = config.get_text_config() if wrapper else config
    model_type = type(text).model_type  # a wrapper's file may give its text model another name
    family = FAMILIES.get(model_type)
    if not family or not (wrapper or _is_class_of(family, config)):
        raise NoFastPathError("it is none of the families on the fast path")
    is_causal = not (family.is_encoder or _is_bidirectional(config))
    honoured = FamilyConfig(text, family, is_causal)
    sizes: Fields = fields | {
        "family": model_type,
        "vocab_size": honoured.vocab_size,
        "hidden_size": honoured.hidden_size,
        "max_positions": honoured.max_position_embeddings,
        "scaled_positions": scaled_positions(honoured),
        "is_causal": is_causal,
    }
    sizes |= family.fields(honoured)
    if wrapper:
        check_config(config, wrapper.keys)
        if wrapper.has_plain_head:
            sizes |= {"logit_scale": 1.0, "logit_cap": 0.0}
    model_config = ModelConfig(**sizes)
    if not is_causal and any(isinstance(mixer, StateSpec) for mixer in model_config.mixers):
        raise BadInputError("state layers with is_causal false are not supported")
    return model_config


def _is_class_of(family: Family, config: Any) -> bool:
    """Tells whether the config names one of the family's classes. Another class may reuse its model_type."""
    return not config.architectures or _architecture(config).lower().startswith(family.class_prefix.lower())


def _is_bidirectional(config: Any) -> bool:
    text = config.get_text_config()
    if text.model_type == "gemma3_text" and text.use_bidirectional_attention:
        return True
    return any(getattr(part, "is_causal", None) is False for part in (config, text))


def _transformers_model_config(config: Any, fields: Fields, obstacle: str) -> ModelConfig:
    """Returns the config for the slower path. `obstacle` says why the fast path cannot run the model."""
    if auto_class(config) is None:
        encoders = ", ".join(name for name, family in FAMILIES.items() if family.is_encoder)
        cause = f"{obstacle}, and it is not a causal model of transformers' own"
        raise BadInputError(f"{cause}. The encoders that run are {encoders}")
    if _is_bidirectional(config):
        raise BadInputError(f"{obstacle}, and its config has is_causal false")
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all"):
        raise BadInputError(f"{obstacle}, and use_bidirectional_attention is not supported on the slower path")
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
    return replace(model_config, pooling=read_pooling(folder, config, model_config, generates))
