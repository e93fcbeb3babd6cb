"""The families on the fast path. Each is a row: its config's keys, how it differs from Llama, and its layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from continuo.configs.fates import Fates
from continuo.configs.model import Activation, Experts
from continuo.engine.models import config_keys, layouts

Fields = dict[str, Any]  # of `ModelConfig`
_FUNCTIONS: dict[str, Any] = {"silu": "silu", "swish": "silu", "gelu": "gelu"}
_FUNCTIONS |= dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], "gelu_tanh")
ALL_BIASES = dict.fromkeys(["qkv_bias", "attention_out_bias", "mlp_bias"], True)


class NoFastPathError(ValueError):
    """transformers may still be able to run it."""


def activation(name: str, is_gated: bool) -> Activation:
    if name not in _FUNCTIONS:
        raise NoFastPathError(f"the activation {name!r} is not supported")
    return Activation(_FUNCTIONS[name], is_gated)


def _llama(config: Any, function: str | None = None) -> Fields:
    has_bias = bool(getattr(config, "attention_bias", False))
    biases = {"qkv_bias": has_bias, "attention_out_bias": has_bias, "mlp_bias": bool(getattr(config, "mlp_bias", 0))}
    return biases | {"norm_eps": config.rms_norm_eps, "activation": activation(function or config.hidden_act, True)}


def _qwen2(config: Any) -> Fields:
    return _llama(config) | {"qkv_bias": True, "attention_out_bias": False}


def _qwen3(config: Any) -> Fields:
    return _llama(config) | {"qk_norm": True}


def _qwen3_moe(config: Any) -> Fields:
    layers = range(config.num_hidden_layers)
    dense = tuple(i for i in layers if i in (config.mlp_only_layers or ()) or (i + 1) % config.decoder_sparse_step)
    sizes = (config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
    return _qwen3(config) | {"experts": Experts(*sizes, bool(config.norm_topk_prob), dense)}


def _mixtral(config: Any) -> Fields:
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    return _llama(config) | {"experts": experts}


def _granite(config: Any) -> Fields:
    return _llama(config) | {
        "attention_scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": 1 / config.logits_scaling,
    }


def _gemma2(config: Any) -> Fields:
    return _llama(config, config.hidden_activation) | {
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "attention_cap": float(getattr(config, "attn_logit_softcapping", None) or 0),
        "embedding_scale": config.hidden_size**0.5,
        "logit_cap": float(config.final_logit_softcapping or 0),
    }


def _gemma3(config: Any) -> Fields:
    return _gemma2(config) | {"qk_norm": True}


def _gpt2(config: Any) -> Fields:
    return ALL_BIASES | {
        "intermediate_size": config.n_inner or 4 * config.hidden_size,
        "norm_eps": config.layer_norm_epsilon,
        "activation": activation(config.activation_function, False),
        "attention_scale": None if config.scale_attn_weights else 1.0,
    }


def _bert(config: Any) -> Fields:
    fields = {"norm_eps": config.layer_norm_eps, "activation": activation(config.hidden_act, False)}
    return ALL_BIASES | fields | {"is_causal": False, "num_segments": config.type_vocab_size}


def _roberta(config: Any) -> Fields:
    offset = config.pad_token_id + 1
    return _bert(config) | {"position_offset": offset, "max_positions": config.max_position_embeddings - offset}


@dataclass(frozen=True)
class Family:
    class_prefix: str
    keys: Fates
    fields: Callable[[Any], Fields] = _llama  # it sees only the honoured keys
    layout: layouts.WeightNames = layouts.LLAMA


FAMILIES = {  # by the model_type of the config, or of its text_config
    "llama": Family("Llama", config_keys.LLAMA),
    "mistral": Family("Mistral", config_keys.MISTRAL),
    "qwen2": Family("Qwen2", config_keys.QWEN2, _qwen2),
    "qwen3": Family("Qwen3", config_keys.QWEN3, _qwen3),
    "gemma2": Family("Gemma2", config_keys.GEMMA2, _gemma2, layouts.GEMMA),
    "gemma3_text": Family("Gemma3", config_keys.GEMMA3_TEXT, _gemma3, layouts.GEMMA),
    "phi3": Family("Phi3", config_keys.PHI3, layout=layouts.PHI3),
    "granite": Family("Granite", config_keys.GRANITE, _granite),
    "gpt2": Family("GPT2", config_keys.GPT2, _gpt2, layouts.GPT2),
    "granitemoe": Family("GraniteMoe", config_keys.GRANITE_MOE, lambda config: _mixtral(config) | _granite(config)),
    "qwen3_moe": Family("Qwen3Moe", config_keys.QWEN3_MOE, _qwen3_moe),
    "mixtral": Family("Mixtral", config_keys.MIXTRAL, _mixtral),
    "bert": Family("Bert", config_keys.BERT, _bert, layouts.BERT),
    "roberta": Family("Roberta", config_keys.BERT, _roberta, layouts.BERT),
    "xlm-roberta": Family("XLMRoberta", config_keys.BERT, _roberta, layouts.BERT),
}
VISION_TYPES = ("idefics3", "smolvlm")
# These hold a text model of one of the families.
WRAPPERS = {"gemma3": config_keys.GEMMA3} | dict.fromkeys(VISION_TYPES, config_keys.IDEFICS3)
