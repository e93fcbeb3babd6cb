"""Reads the sizes and the RoPE settings that all models have from transformers' config."""

from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.model import ModelConfig, Rope
from continuo.engine.checkpoint.config_check import check_parameters
from continuo.engine.models.families import FAMILIES
from continuo.engine.models.families.base import Fields, NoFastPathError
from continuo.engine.models.families.keys import ROPE_PARAMETERS

# dynamic equals default up to the model's own length, and longer sequences are refused.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_FULL = "full_attention"
_SLIDING = "sliding_attention"
_MAX_HEAD_DIM = 256


def check_rope_type(stored: dict[str, Any]) -> None:
    """Refuses an unknown RoPE type in a raw config. transformers' own error would not name the type."""
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        return
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in _ROPE_TYPES and kind != "su":  # an old name for longrope
        raise BadInputError(f"the RoPE scaling type {kind!r} is not supported; these are: {', '.join(_ROPE_TYPES)}")


def common_fields(config: Any) -> Fields:
    """Returns the `ModelConfig` fields that every family spells the same way."""
    heads = config.num_attention_heads
    fields = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": getattr(config, "intermediate_size", 0),
        "num_layers": config.num_hidden_layers,
        "num_heads": heads,
        "num_kv_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "max_positions": config.max_position_embeddings,
        "scaled_positions": _scaled_positions(config),
        "windows": _windows(config),
    }
    if heads % fields["num_kv_heads"]:
        raise BadInputError("num_attention_heads must be a multiple of num_key_value_heads")
    if fields["head_dim"] % 2 or fields["head_dim"] > _MAX_HEAD_DIM:
        raise BadInputError(f"a head's size must be even and at most {_MAX_HEAD_DIM}, not {fields['head_dim']}")
    return fields


def rope_fields(config: Any, head_dim: int) -> Fields:
    """Returns the RoPE of a family's config, which may have one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        return {}
    if "rope_type" in parameters:
        return {"rope": _rope(config, parameters, head_dim)}
    ropes = {kind: _rope(config, parameters[kind], head_dim, layer_type=kind) for kind in set(config.layer_types)}
    if any(rope.long_frequencies for rope in ropes.values()):
        raise BadInputError("longrope for only one type of layer is not supported")
    return {"rope": ropes.get(_FULL) or ropes[_SLIDING], "window_rope": ropes.get(_SLIDING)}


def fallback_model_config(config: Any, fields: Fields) -> ModelConfig:
    """Returns the config for the slower path. It builds an empty model, to count parameters and to refuse early."""
    import torch
    from transformers import AutoModelForCausalLM

    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise BadInputError("its LongRoPE would depend on the longest sequence in the batch")
    if getattr(config, "attn_temperature_tuning", False):
        raise BadInputError("its attention's temperature would depend on a token's place in the batch")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    if not model.is_backend_compatible() or getattr(model, "_is_stateful", False):
        raise BadInputError("it is not made of layers that use transformers' attention interface alone")
    text = config.get_text_config()
    sizes: Fields = common_fields(text) | fields | {"family": None, "norm_eps": 0.0, "intermediate_size": 0}
    if not hasattr(type(text), "sliding_window"):  # transformers ignores one in the file of a model that has none
        sizes["windows"] = ()
    return ModelConfig(**sizes, other_parameters=model.num_parameters() - ModelConfig(**sizes).num_parameters)


def _scaled_positions(config: Any) -> int:
    """Returns the length that YaRN or linear scaling reaches, or 0.

    Model cards tell users to add these, and to leave max_position_embeddings as it is.
    """
    parameters = getattr(config, "rope_parameters", None) or {}
    full = parameters.get(_FULL)
    if full and full["rope_type"] == "yarn":  # only these layers count, since windows do not grow with the context
        parameters = full
    factor = parameters.get("factor") or 0
    match parameters.get("rope_type"):
        case "yarn":
            return int(factor * parameters["original_max_position_embeddings"])
        case "linear":
            return int(factor * config.max_position_embeddings)
    return 0


def _windows(config: Any) -> tuple[int, ...]:
    window = getattr(config, "sliding_window", None) or 0
    kinds = getattr(config, "layer_types", None) or [_SLIDING] * config.num_hidden_layers
    if others := set(kinds) - {_FULL, _SLIDING}:
        raise BadInputError(f"layers of type {min(others)!r} are not supported")
    if not window:
        return ()
    return tuple(window if kind == _SLIDING else 0 for kind in kinds)


def _rope(config: Any, parameters: dict[str, Any], head_dim: int, **layer: str) -> Rope:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    check_rope_type({"rope_parameters": parameters})
    check_parameters(parameters, ROPE_PARAMETERS)
    kind = parameters["rope_type"]
    rotary_factor = parameters.get("partial_rotary_factor", 1.0)
    if rotary_factor != 1 and not FAMILIES[config.model_type].has_partial_rope:
        raise NoFastPathError("partial_rotary_factor is not supported")
    if kind == "default":
        rotary_dim = int(head_dim * rotary_factor)
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
        return Rope(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()))
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, **layer)
    if kind != "longrope":
        return Rope(tuple(frequencies.tolist()), float(scale))
    length = parameters["original_max_position_embeddings"]
    long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length + 1, **layer)
    return Rope(tuple(frequencies.tolist()), float(scale), tuple(long_frequencies.tolist()), length)
