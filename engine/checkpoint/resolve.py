"""Asks transformers, the authority on both, what a checkpoint's config and tokenizer mean."""

import json
from pathlib import Path
from typing import Any

from continuo.configs.files import read_text
from continuo.configs.model import ModelDescription, ModelShape, TokenizerSpec
from continuo.engine.models.families import Family, family_of

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# dynamic equals default up to the model's own length, and longer sequences are refused.
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


def resolve(folder: Path, trust_remote_code: bool, with_tokenizer: bool) -> ModelDescription:
    stored = _read_json(folder / "config.json")
    family = family_of(stored)
    _refuse_unsupported(stored)
    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(family.model_type).from_pretrained(folder)
    except Exception as error:  # its validators raise many types
        raise ValueError(f"transformers cannot read {folder / 'config.json'}: {error}") from error
    tokenizer: Any = _load_tokenizer(folder, trust_remote_code) if with_tokenizer else None
    generation_file = folder / "generation_config.json"
    generation = _read_json(generation_file) if generation_file.is_file() else {}
    eos = [tokenizer.eos_token_id if with_tokenizer else None, config.eos_token_id, generation.get("eos_token_id")]
    eos_ids = {i for ids in eos for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int)}
    return ModelDescription(
        shape=_shape(config, family),
        tokenizer=_tokenizer_spec(tokenizer) if with_tokenizer else None,
        eos_token_ids=tuple(sorted(i for i in eos_ids if 0 <= i < config.vocab_size)),
        sampling_defaults=_sampling_defaults(generation),
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return values


def _refuse_unsupported(stored: dict[str, Any]) -> None:
    if quantization := stored.get("quantization_config"):
        raise ValueError(f"checkpoints quantised with {quantization.get('quant_method')!r} are not supported")
    if (activation := stored.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ValueError(f"the activation {activation!r} is not supported")
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if (kind := rope.get("rope_type", rope.get("type", "default"))) not in _ROPE_TYPES:
        raise ValueError(f"the RoPE scaling type {kind!r} is not supported; these are: {', '.join(_ROPE_TYPES)}")


def _shape(config: Any, family: Family) -> ModelShape:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, rope_scale = _rope(config, head_dim)
    if 2 * len(frequencies) != head_dim:
        raise ValueError(f"RoPE must rotate all of a head's {head_dim} values, not {2 * len(frequencies)}")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    if unsupported := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        raise ValueError(f"layers of type {min(unsupported)!r} are not supported")
    dtype: Any = str(config.dtype).removeprefix("torch.")
    return ModelShape(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        max_positions=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        rope_frequencies=frequencies,
        rope_scale=rope_scale,
        tied_embeddings=bool(config.tie_word_embeddings),
        attention_bias=bool(getattr(config, "attention_bias", False)),
        mlp_bias=bool(getattr(config, "mlp_bias", False)),
        head_norm=family.head_norm,
        stored_dtype=dtype if dtype in ("float32", "float16") else "bfloat16",
    )


def _rope(config: Any, head_dim: int) -> tuple[tuple[float, ...], float]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return tuple(frequencies.tolist()), float(scale)


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # Given no vocabulary, transformers makes up an empty one rather than failing.
    if not any(next(folder.glob(name), None) for name in ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")):
        raise ValueError(
            f"{folder} has no tokenizer: expected tokenizer.json, tokenizer.model or vocab.json. "
            "With --skip-tokenizer-init it takes token ids alone."
        )
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise ValueError(f"transformers cannot load the tokenizer in {folder}: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} is not supported: it is not built on the tokenizers library")
    return tokenizer


def _tokenizer_spec(tokenizer: Any) -> TokenizerSpec:
    template = tokenizer.chat_template
    return TokenizerSpec(
        serialized=tokenizer.backend_tokenizer.to_str(),
        size=max(tokenizer.get_vocab().values()) + 1,
        split_special_tokens=bool(tokenizer.split_special_tokens),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        tool_template=template.get("tool_use") if isinstance(template, dict) else None,
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    )


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    """Only what the file states. transformers' own fallbacks, such as top_k 50, are not the model's."""
    defaults = {name: generation.get(name) for name in _SAMPLING_DEFAULTS}
    defaults["max_tokens"] = generation.get("max_new_tokens")
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return {name: value for name, value in defaults.items() if value is not None}
