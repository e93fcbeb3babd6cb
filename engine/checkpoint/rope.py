"""Reads RoPE's settings from transformers' config, whose own functions give the frequencies."""

from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.fates import first_refusal, refused
from continuo.configs.layers import Rope
from continuo.engine.models.families.base import Family, NoFastPathError
from continuo.engine.models.families.keys import ROPE_PARAMETERS
from continuo.engine.models.families.specs import FULL

# dynamic equals default up to the model's own length, and longer sequences are refused.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_DEFAULT_SECTIONS = dict.fromkeys(["qwen3_vl_text", "qwen3_vl_moe_text"], (24, 20, 20))
_QWEN3_5_SECTIONS = (11, 11, 10)


def check_rope_type(stored: dict[str, Any]) -> None:
    """Refuses an unknown RoPE type in a raw config. transformers' own error would not name the type."""
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        return
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in (*_ROPE_TYPES, "su", "mrope"):  # old names for longrope, and for default with sections
        raise BadInputError(f"the RoPE scaling type {kind!r} is not supported; these are: {', '.join(_ROPE_TYPES)}")


def scaled_positions(config: Any) -> int:
    """Returns the length that YaRN or linear scaling reaches, or 0.

    Model cards tell users to add these, and to leave max_position_embeddings as it is.
    """
    parameters = getattr(config, "rope_parameters", None) or {}
    full = parameters.get(FULL)
    if full and full["rope_type"] == "yarn":  # only these layers count, since windows do not grow with the context
        parameters = full
    factor = parameters.get("factor") or 0
    match parameters.get("rope_type"):
        case "yarn":
            return int(factor * parameters["original_max_position_embeddings"])
        case "linear":
            return int(factor * config.max_position_embeddings)
    return 0


def read_rope(config: Any, family: Family, head_dim: int, layer_type: str) -> Rope:
    """Returns the RoPE of a type of layer. A config has one set of parameters, or one for each type."""
    parameters = config.rope_parameters
    layer = {}
    if "rope_type" not in parameters:
        parameters = parameters[layer_type]
        layer = {"layer_type": layer_type}
    check_rope_type({"rope_parameters": parameters})
    own_keys = family.rope_keys or {}
    if refusal := first_refusal(parameters, {**ROPE_PARAMETERS, **own_keys}, refused("it is newer than the fast path")):
        raise NoFastPathError(refusal.message)
    kind = parameters["rope_type"]
    if kind == "longrope" and layer:
        raise BadInputError("longrope for only one type of layer is not supported")
    rotary_factor = 1 if kind == "proportional" else parameters.get("partial_rotary_factor", 1)
    if rotary_factor != 1 and not family.has_partial_rope:
        raise NoFastPathError("partial_rotary_factor is not supported")

    frequencies, scale = _frequencies(config, parameters, int(head_dim * rotary_factor), layer)
    fields: dict[str, Any] = {"rotary_dim": 2 * len(frequencies), "scale": scale}
    if fields["rotary_dim"] > head_dim:
        raise BadInputError(f"RoPE has {len(frequencies)} frequencies, which is too many for heads of size {head_dim}")
    frequencies = tuple(filter(None, frequencies))  # proportional RoPE ends in zeros
    if kind == "longrope":
        length = parameters["original_max_position_embeddings"]
        long_frequencies, _ = _frequencies(config, parameters, head_dim, {"seq_len": length + 1})
        if long_frequencies != frequencies:
            fields |= {"long_frequencies": long_frequencies, "short_length": length}
    if "llama_4_scaling_beta" in own_keys:
        fields["query_scaling"] = (parameters["llama_4_scaling_beta"], parameters["original_max_position_embeddings"])
    if "mrope_section" in own_keys:
        default = _DEFAULT_SECTIONS.get(config.model_type, _QWEN3_5_SECTIONS)
        fields["axes"] = _interleaved_axes(parameters.get("mrope_section", default), len(frequencies))
    return Rope(frequencies, **fields)


def default_frequencies(theta: float, rotary_dim: int) -> tuple[float, ...]:
    import torch

    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
    return tuple((1.0 / theta**exponents).tolist())


def _frequencies(
    config: Any, parameters: dict[str, Any], rotary_dim: int, options: dict[str, Any]
) -> tuple[tuple[float, ...], float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if parameters["rope_type"] == "default":
        return default_frequencies(parameters["rope_theta"], rotary_dim), 1.0
    frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, **options)
    return tuple(frequencies.tolist()), float(scale)


def _interleaved_axes(sections: list[int], count: int) -> tuple[int, ...]:
    """Returns M-RoPE's axis for each pair. Time, height and width take turns, and time has all that are left."""
    return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(count))
