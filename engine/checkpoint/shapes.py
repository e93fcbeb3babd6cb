"""Reads a model's shape from transformers' config."""

from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.model import ModelConfig, Rope
from continuo.engine.checkpoint.config_check import check_parameters
from continuo.engine.models.families import FAMILIES
from continuo.engine.models.families.base import Fields, NoFastPathError
from continuo.engine.models.families.keys import ROPE_PARAMETERS

# dynamic equals default up to the model's own length, and longer sequences are refused.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_MOST_HEAD_DIM = 256


def check_rope_type(stored: dict[str, Any]) -> None:
    """Before transformers reads the config, since its own error does not name the type."""
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if isinstance(rope, dict) and (kind := rope.get("rope_type", rope.get("type", "default"))) not in (
        *_ROPE_TYPES,
        "su",
    ):
        raise BadInputError(f"the RoPE scaling type {kind!r} is not supported; these are: {', '.join(_ROPE_TYPES)}")


def common_fields(config: Any) -> Fields:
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
    if fields["head_dim"] % 2 or fields["head_dim"] > _MOST_HEAD_DIM:
        raise BadInputError(f"a head's size must be even and at most {_MOST_HEAD_DIM}, not {fields['head_dim']}")
    return fields


def rope_fields(config: Any, head_dim: int) -> Fields:
    if not (parameters := getattr(config, "rope_parameters", None)):
        return {}
    if "rope_type" in parameters:
        return {"rope": _rope(config, parameters, head_dim)}
    ropes = {kind: _rope(config, parameters[kind], head_dim, layer_type=kind) for kind in set(config.layer_types)}
    if any(rope.long_frequencies for rope in ropes.values()):
        raise BadInputError("longrope for only one type of layer is not supported")
    return {"rope": ropes.get(_FULL) or ropes[_SLIDING], "window_rope": ropes.get(_SLIDING)}


def fallback_shape(config: Any, fields: Fields) -> ModelConfig:
    """Builds the model with no weights, to count them and to refuse early what cannot run."""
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
    """How far YaRN or linear scaling reaches. Model cards have users add these, and leave the config's length alone."""
    parameters = getattr(config, "rope_parameters", None) or {}
    factor = parameters.get("factor") or 0
    if (full := parameters.get(_FULL)) and full["rope_type"] == "yarn":  # windows do not grow with the context
        parameters, factor = full, full.get("factor") or 0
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
    return tuple(window * (kind == _SLIDING) for kind in kinds) if window else ()


def _rope(config: Any, parameters: dict[str, Any], head_dim: int, **layer: str) -> Rope:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    check_rope_type({"rope_parameters": parameters})
    check_parameters(parameters, ROPE_PARAMETERS)
    share, kind = parameters.get("partial_rotary_factor", 1.0), parameters["rope_type"]
    if share != 1 and not FAMILIES[config.model_type].has_partial_rope:
        raise NoFastPathError("partial_rotary_factor is not supported")
    if kind == "default":
        turning = int(head_dim * share)
        exponents = torch.arange(0, turning, 2, dtype=torch.float32) / turning
        return Rope(tuple((1.0 / parameters["rope_theta"] ** exponents).tolist()))
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, **layer)
    if kind != "longrope":
        return Rope(tuple(frequencies.tolist()), float(scale))
    length = parameters["original_max_position_embeddings"]
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length + 1, **layer)
    return Rope(tuple(frequencies.tolist()), float(scale), tuple(long.tolist()), length)
