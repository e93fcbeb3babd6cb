"""Turns a GGUF model's RoPE keys, and its tensors of factors, into transformers' `rope_parameters`."""

import math

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.gguf.metadata import Factor, GGUFModel, Json, Positive, Size

DEFAULT_BASE = 10000.0
_NEVER_TURNS = 1e20  # Gemma 4 has a larger factor for each pair that is not rotated


def rope_parameters(model: GGUFModel, head_dim: int, truncates: bool = True) -> Json:
    """`truncates` is YaRN's option, for a file that does not state it."""
    rotary_dim = model.get("rope.dimension_count", Size, head_dim)
    if rotary_dim > head_dim or rotary_dim % 2:
        raise model.unsupported("rope.dimension_count", f" as {rotary_dim}, for heads of size {head_dim}")
    parameters = {"rope_type": "default", "rope_theta": model.get("rope.freq_base", Positive, DEFAULT_BASE)}
    if rotary_dim != head_dim:
        parameters["partial_rotary_factor"] = _share(rotary_dim, head_dim)
    model.skip("rope.scaling.finetuned")  # it only records how the model was trained
    original = model.get("rope.scaling.original_context_length", Size, model.get("context_length", Size))
    by_keys = _scaling_by_keys(model, original, truncates)
    by_tensors = _scaling_by_tensors(model, original, rotary_dim // 2)
    if by_keys and by_tensors:
        raise model.unsupported("rope.scaling.factor", " beside a tensor of factors")
    return parameters | by_keys | by_tensors


def proportional_parameters(model: GGUFModel, head_dim: int) -> Json:
    """Returns the parameters of Gemma 4's full attention, which rotates only its first pairs."""
    model.expect("rope.dimension_count", head_dim)
    factors = model.take_factors("rope_freqs.weight", head_dim // 2) or [1.0] * (head_dim // 2)
    num_rotated = factors.count(1.0)
    if not num_rotated or min(factors[num_rotated:], default=math.inf) < _NEVER_TURNS:
        raise BadInputError("its tensor rope_freqs.weight has factors that Gemma 4's RoPE does not")
    return {
        "rope_type": "proportional",
        "rope_theta": model.get("rope.freq_base", Positive),
        "partial_rotary_factor": _share(2 * num_rotated, head_dim),
    }


def _scaling_by_keys(model: GGUFModel, original: int, truncates: bool) -> Json:
    model.expect("rope.scaling.type", "linear", "yarn", "longrope", "none")
    kind = model.get("rope.scaling.type", str, "linear")
    factor = model.get("rope.scaling.factor", Factor, model.get("rope.scale_linear", Factor, 0)) or 1.0
    if kind == "linear" and factor != 1:
        return {"rope_type": "linear", "factor": factor}
    if kind != "yarn":
        return {}
    # Converters copy these from keys that transformers does not read, and llama.cpp does not read them either.
    model.skip("rope.scaling.yarn_ext_factor", "rope.scaling.yarn_attn_factor")
    parameters = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": model.get("rope.scaling.yarn_beta_fast", Positive, 32.0),
        "beta_slow": model.get("rope.scaling.yarn_beta_slow", Positive, 1.0),
        "truncate": model.get("rope.scaling.yarn_truncate", bool, truncates),
    }
    if multiplier := model.get("rope.scaling.yarn_log_multiplier", Factor, 0):
        parameters |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return parameters


def _scaling_by_tensors(model: GGUFModel, original: int, num_pairs: int) -> Json:
    """Llama 3's scaling is stored as a divisor for each frequency. That is LongRoPE with one set of factors."""
    short = model.take_factors("rope_freqs.weight", num_pairs)
    long = short
    if not short:
        short = model.take_factors("rope_factors_short.weight", num_pairs)
        long = model.take_factors("rope_factors_long.weight", num_pairs)
    if not (short or long or model.get("rope.scaling.type", str, "") == "longrope"):
        model.expect("rope.scaling.attn_factor", 1)
        return {}
    if not (short and long):
        raise BadInputError("it lacks LongRoPE's tensor rope_factors_short.weight or rope_factors_long.weight")
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
        "factor": model.get("context_length", Size) / original,
        "attention_factor": model.get("rope.scaling.attn_factor", Positive, 1.0),
    }


def _share(part: int, whole: int) -> float:
    """Returns a fraction that gives `part` again when transformers multiplies by it and rounds down."""
    share = part / whole
    return share if int(whole * share) == part else math.nextafter(share, 1)
