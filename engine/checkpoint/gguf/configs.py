"""Writes the config.json that a GGUF model's keys describe, for each architecture.

What a file leaves out is as llama.cpp has it. Each function reads all the keys that it understands, and any other
key of the architecture is then refused.
"""

from typing import Any

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.gguf.metadata import Count, Factor, GGUFModel, Json, Positive, Size
from continuo.engine.checkpoint.gguf.rope import DEFAULT_BASE, proportional_parameters, rope_parameters
from continuo.engine.checkpoint.gguf.weight_recipes import repeats_key_heads
from continuo.engine.models.families.specs import FULL, LINEAR, SLIDING

_SOFTMAX = 1  # as expert_gating_func has them
_SIGMOID = 2
_GEMMA2_27B_LAYERS = 46
_GEMMA3_27B_LAYERS = 62


def llama(model: GGUFModel) -> Json:
    if model.has("ffn_gate_inp.weight"):
        return _decoder(model, "mixtral") | _experts(model)
    return _decoder(model, "llama") | _biases(model)


def mistral3(model: GGUFModel) -> Json:
    config = llama(model)
    if beta := model.get("attention.temperature_scale", Factor, 0):
        original = model.get("rope.scaling.original_context_length", Size, config["max_position_embeddings"])
        config["rope_parameters"] |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
        config["model_type"] = "ministral3"
    return config


def smollm3(model: GGUFModel) -> Json:
    has_rope = model.by_layer("attention.rope_pattern", bool, [bool((i + 1) % 4) for i in range(model.num_layers)])
    return _decoder(model, "smollm3") | _biases(model) | {"no_rope_layers": list(map(int, has_rope))}


def phi3(model: GGUFModel) -> Json:
    config = _decoder(model, "phi3")
    original = model.get("rope.scaling.original_context_length", Size, config["max_position_embeddings"])
    window = model.get("attention.sliding_window", Count, 0)
    return config | {"original_max_position_embeddings": original, "sliding_window": window or None}


def qwen2(model: GGUFModel) -> Json:
    return _decoder(model, "qwen2")


def qwen3(model: GGUFModel) -> Json:
    model.skip("rope.dimension_sections", "n_deepstack_layers")  # Qwen3-VL's, which only images are affected by
    if not model.has("ffn_gate_inp.weight"):
        return _decoder(model, "qwen3") | _biases(model)
    model.expect("expert_shared_feed_forward_length", 0)
    dense_layers = [index for index, is_dense in enumerate(model.layers_with("ffn_down.weight")) if is_dense]
    options = {"norm_topk_prob": True, "mlp_only_layers": dense_layers}
    return _decoder(model, "qwen3_moe") | _biases(model) | _experts(model, "num_experts") | options


def qwen35(model: GGUFModel) -> Json:
    """Qwen3-Next is stored as Qwen3.5 is, so it runs as that."""
    model.skip("rope.dimension_sections")  # a text's positions are the same on every axis
    model.skip("attention.recurrent_layers", "full_attention_interval")  # each layer's tensors show what it is
    state = _state_sizes(model)
    config: Json = _decoder(model, "qwen3_5_text") | {
        "layer_types": [LINEAR if is_linear else FULL for is_linear in model.layers_with("ssm_a")],
        "attention_bias": model.has("attn_output.bias"),
        "linear_conv_kernel_dim": state["conv_size"],
        "linear_key_head_dim": state["key_dim"],
        "linear_value_head_dim": state["value_dim"],
        "linear_num_key_heads": state["heads" if repeats_key_heads(model) else "groups"],
        "linear_num_value_heads": state["heads"],
    }
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    if not model.has("ffn_gate_inp.weight"):
        return config
    shared = {"shared_expert_intermediate_size": model.size("expert_shared_feed_forward_length")}
    return config | _experts(model, "num_experts") | shared | {"model_type": "qwen3_5_moe_text"}


def gemma(model: GGUFModel) -> Json:
    """Once its norms have their one added, the first Gemma is Granite with another activation."""
    config = _decoder(model, "granite")
    multipliers = {"embedding_multiplier": config["hidden_size"] ** 0.5, "attention_multiplier": _scale(config)}
    return config | multipliers | {"hidden_act": "gelu_pytorch_tanh"}


def gemma2(model: GGUFModel) -> Json:
    config = _decoder(model, "gemma2")
    model.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | {
        "sliding_window": model.get("attention.sliding_window", Size, 4096),
        "layer_types": _window_types(model, period=2),
        "query_pre_attn_scalar": _gemma_query_scalar(config, _GEMMA2_27B_LAYERS),
        "attn_logit_softcapping": model.get("attn_logit_softcapping", Factor, 50.0),
        "final_logit_softcapping": model.get("final_logit_softcapping", Factor, 30.0),
    }


def gemma3(model: GGUFModel) -> Json:
    config = _decoder(model, "gemma3_text")
    window = model.get("attention.sliding_window", Count, 0)
    return config | {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _window_types(model, period=6) if window else [FULL] * model.num_layers,
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: _window_rope(model)},
        "query_pre_attn_scalar": _gemma_query_scalar(config, _GEMMA3_27B_LAYERS),
        "final_logit_softcapping": model.get("final_logit_softcapping", Factor, 0.0) or None,
    }


def gemma4(model: GGUFModel) -> Json:
    types = _window_types(model, period=6)
    if types[-1] != FULL:  # transformers would silently make it so
        raise model.unsupported("attention.sliding_window_pattern", " with a window in the last layer")
    num_shared = model.get("attention.shared_kv_layers", Count, 0)
    num_owners = max(model.num_layers - num_shared, 0)
    kv_heads = model.by_layer("attention.head_count_kv", Size)
    widths = model.by_layer("feed_forward_length", Size)
    is_double_wide = widths != widths[:1] * len(widths)
    if is_double_wide and widths != widths[:1] * num_owners + [2 * widths[0]] * num_shared:
        raise model.unsupported("feed_forward_length", " with these values by layer")
    head_dims = {FULL: _head_dim(model), SLIDING: _head_dim(model, "_swa")}
    model.expect("rope.dimension_count_swa", head_dims[SLIDING])
    owned_tensors = (model.layers_with(f"{name}.weight")[:num_owners] for name in ("attn_k", "attn_v"))
    config = _sizes(model, "gemma4_text")
    config |= {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": is_double_wide,
        "head_dim": head_dims[SLIDING],
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(types)
            if kind == FULL or kv_heads[index] != kv_heads[0]
        },
        "attention_k_eq_v": any(keys and not values for keys, values in zip(*owned_tensors, strict=True)),
        "num_kv_shared_layers": num_shared,
        "sliding_window": model.get("attention.sliding_window", Size),
        "layer_types": types,
        "rope_parameters": {FULL: proportional_parameters(model, head_dims[FULL]), SLIDING: _window_rope(model)},
        "final_logit_softcapping": model.get("final_logit_softcapping", Factor, 0.0) or None,
        "hidden_size_per_layer_input": model.get("embedding_length_per_layer_input", Count, 0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    if model.has("ffn_gate_inp.weight"):
        config |= _experts(model, "num_experts") | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config


def gpt_oss(model: GGUFModel) -> Json:
    config = _decoder(model, "gpt_oss", truncates=False) | _experts(model)
    model.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | {
        "intermediate_size": config["moe_intermediate_size"],
        "attention_bias": model.has("attn_output.bias"),
        "sliding_window": model.get("attention.sliding_window", Size),
        "layer_types": _window_types(model, period=2),
    }


def granite(model: GGUFModel) -> Json:
    has_rope = model.get("rope.scaling.finetuned", bool, True)  # Granite's files use the key for this
    model.skip("deepstack_mapping")  # only images are affected by it
    config = _decoder(model, "granite") | _biases(model)
    config |= {
        "attention_multiplier": model.get("attention.scale", Factor, 0) or _scale(config),
        "embedding_multiplier": model.get("embedding_scale", Factor, 0) or 1.0,
        "residual_multiplier": model.get("residual_scale", Factor, 0) or 1.0,
        "logits_scaling": model.get("logit_scale", Factor, 0) or 1.0,
    }
    shared_size = model.get("expert_shared_feed_forward_length", Count, 0)
    has_experts = model.has("ffn_gate_inp.weight")
    if has_experts:
        config |= _experts(model) | {"model_type": "granitemoe"}
    if has_rope and not model.has("ssm_a", "ffn_down_shexp.weight"):
        return config
    config |= {
        "model_type": "granitemoehybrid",
        "position_embedding_type": "rope" if has_rope else "nope",
        "layer_types": [LINEAR if is_linear else FULL for is_linear in model.layers_with("ssm_a")],
        "shared_intermediate_size": shared_size or config["intermediate_size"],
        "num_local_experts": config.get("num_local_experts", 0),
        "mamba_n_heads": 1,
    }
    if not model.has("ssm_a"):
        return config
    state = _state_sizes(model)
    return config | {
        "mamba_n_heads": state["heads"],
        "mamba_n_groups": state["groups"],
        "mamba_d_state": state["key_dim"],
        "mamba_d_head": state["value_dim"],
        "mamba_d_conv": state["conv_size"],
        "mamba_expand": state["heads"] * state["value_dim"] // config["hidden_size"],
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has("ssm_out.bias"),
    }


def nemotron_h(model: GGUFModel) -> Json:
    model.skip("rope.freq_base", "rope.dimension_count", "rope.scaling.finetuned")  # it has no RoPE
    model.skip("expert_shared_count")  # the shared experts are one, of their joint size
    signs = {LINEAR: "ssm_a", FULL: "attn_output.weight", "moe": "ffn_gate_inp.weight"}
    layers = {kind: model.layers_with(name) for kind, name in signs.items()}
    types = [next((kind for kind in signs if layers[kind][index]), "mlp") for index in range(model.num_layers)]
    model.skip("feed_forward_length")  # it does not tell an MLP's width from the experts'
    widths = [model.tensor(f"blk.{i}.ffn_up.weight").shape[0] for i, kind in enumerate(types) if kind == "mlp"]
    state = _state_sizes(model)
    config = _sizes(model, "nemotron_h") | {
        "layers_block_type": types,
        "num_key_value_heads": _in_every_layer(model, "attention.head_count_kv"),
        "head_dim": _head_dim(model),
        "intermediate_size": max(widths, default=1),
        "mlp_bias": model.has("ffn_down.bias", "ffn_down_shexp.bias"),
        "mamba_num_heads": state["heads"],
        "n_groups": state["groups"],
        "ssm_state_size": state["key_dim"],
        "mamba_head_dim": state["value_dim"],
        "conv_kernel": state["conv_size"],
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "use_bias": model.has("ssm_out.bias"),
    }
    config["layer_norm_epsilon"] = config.pop("rms_norm_eps")
    if "moe" not in types:
        return config
    shared = {"moe_shared_expert_intermediate_size": model.size("expert_shared_feed_forward_length")}
    return config | _grouped_experts(model) | shared | {"moe_latent_size": model.size("moe_latent_size", None)}


def lfm2(model: GGUFModel) -> Json:
    config = _decoder(model, "lfm2") | {
        "layer_types": ["conv" if is_conv else FULL for is_conv in model.layers_with("shortconv.conv.weight")],
        "conv_L_cache": model.size("shortconv.l_cache"),
        "conv_bias": model.has("shortconv.conv.bias"),
    }
    config["norm_eps"] = config.pop("rms_norm_eps")
    if not model.has("ffn_gate_inp.weight"):
        return config | {"block_auto_adjust_ff_dim": False}
    config |= _experts(model, "num_experts", _SIGMOID)
    return config | {
        "model_type": "lfm2_moe",
        "num_dense_layers": model.get("leading_dense_block_count", Count, 0),
        "use_expert_bias": model.has("exp_probs_b.bias"),
    }


def glm4moe(model: GGUFModel) -> Json:
    config = _decoder(model, "glm4_moe") | _grouped_experts(model)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config | {
        "n_shared_experts": model.size("expert_shared_count"),
        "first_k_dense_replace": model.get("leading_dense_block_count", Count, 0),
        "attention_bias": model.has("attn_q.bias", "attn_qkv.bias"),
        "use_qk_norm": model.has("attn_q_norm.weight"),
    }


def minimax_m2(model: GGUFModel) -> Json:
    config = _decoder(model, "minimax_m2") | _experts(model, gating=_SIGMOID)
    return config | {"intermediate_size": config["moe_intermediate_size"]}


def _sizes(model: GGUFModel, model_type: str) -> Json:
    """Returns what every architecture has."""
    embedding = model.tensor("token_embd.weight")
    hidden_size = model.size("embedding_length")
    if embedding.shape[1:] != (hidden_size,):
        raise BadInputError(f"its token_embd.weight has shape {list(embedding.shape)}, for a width of {hidden_size}")
    model.skip("vocab_size")  # the embedding's rows decide
    model.skip("tensor_data_layout")  # early converters named the only layout that there is
    eps_key = "attention.layer_norm_rms_epsilon"
    if eps_key not in model.values and "attention.layer_norm_epsilon" in model.values:  # as Nemotron may have it
        eps_key = "attention.layer_norm_epsilon"
    model.skip("attention.layer_norm_epsilon")
    model.expect("attention.causal", True)
    model.expect("embedding_length_out", hidden_size)
    if not model.has("ffn_gate_inp.weight"):
        model.skip_all("expert_", "moe_")
    if not model.has("ssm_a"):
        model.skip_all("ssm.")
    return {
        "model_type": model_type,
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden_size,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": _in_every_layer(model, "attention.head_count"),
        "max_position_embeddings": model.get("context_length", Size),
        "rms_norm_eps": model.get(eps_key, Positive),
        "tie_word_embeddings": "output.weight" not in model.tensors,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),  # or the class's defaults would count
    }


def _decoder(model: GGUFModel, model_type: str, truncates: bool = True) -> Json:
    """Returns what the architectures with one kind of attention have."""
    config = _sizes(model, model_type)
    head_dim = _head_dim(model)
    config |= {
        "num_key_value_heads": _in_every_layer(model, "attention.head_count_kv", config["num_attention_heads"]),
        "head_dim": head_dim,
        "rope_parameters": rope_parameters(model, head_dim, truncates),
    }
    if model.get("feed_forward_length", Any, 0) or not model.has("ffn_gate_inp.weight"):
        config["intermediate_size"] = _in_every_layer(model, "feed_forward_length")
    return config


def _in_every_layer(model: GGUFModel, name: str, *default: Any) -> int:
    """Returns a size that is the same in all layers, but for those that lack the part and have zero."""
    sizes: set[int] = set(model.by_layer(name, Count, *default)) - {0}
    if len(sizes) != 1:
        raise model.unsupported(name, " with a value for each layer" if sizes else " as 0")
    return sizes.pop()


def _head_dim(model: GGUFModel, suffix: str = "") -> int:
    heads = _in_every_layer(model, "attention.head_count")
    model.check_size("attention.head_count", heads)
    head_dim: int = model.size(f"attention.key_length{suffix}", max(model.size("embedding_length") // heads, 1))
    model.check_size(f"attention.key_length{suffix}", heads * head_dim)
    model.expect(f"attention.value_length{suffix}", head_dim)
    return head_dim


def _scale(config: Json) -> float:
    return float(config["head_dim"] ** -0.5)


def _biases(model: GGUFModel) -> Json:
    return {"attention_bias": model.has("attn_q.bias", "attn_qkv.bias"), "mlp_bias": model.has("ffn_down.bias")}


def _experts(model: GGUFModel, count_key: str = "num_local_experts", gating: int = _SOFTMAX) -> Json:
    """Returns the sizes of experts that are chosen from one group, and whose weights add up to one."""
    model.expect("expert_gating_func", gating)
    model.expect("expert_group_count", 0, 1)
    model.expect("expert_group_used_count", 0, 1)
    model.expect("expert_weights_scale", 0, 1)
    model.expect("expert_weights_norm", True)
    return _expert_sizes(model, count_key)


def _grouped_experts(model: GGUFModel) -> Json:
    """Returns the sizes of experts with DeepSeek-V3's routing."""
    model.expect("expert_gating_func", _SIGMOID)
    return _expert_sizes(model, "n_routed_experts") | {
        "n_group": model.get("expert_group_count", Count, 0) or 1,
        "topk_group": model.get("expert_group_used_count", Count, 0) or 1,
        "routed_scaling_factor": model.get("expert_weights_scale", Factor, 0) or 1.0,
        "norm_topk_prob": model.get("expert_weights_norm", bool, False),
    }


def _expert_sizes(model: GGUFModel, count_key: str) -> Json:
    width_key = "expert_feed_forward_length" if "expert_feed_forward_length" in model.values else "feed_forward_length"
    return {
        count_key: model.size("expert_count"),
        "num_experts_per_tok": _in_every_layer(model, "expert_used_count"),
        "moe_intermediate_size": _in_every_layer(model, width_key),
    }


def _state_sizes(model: GGUFModel) -> dict[str, int]:
    """Returns the sizes of Mamba-2 or Gated DeltaNet, which share their keys."""
    heads = model.size("ssm.time_step_rank")
    groups = model.size("ssm.group_count")
    key_dim = model.size("ssm.state_size")
    value_dim, remainder = divmod(model.size("ssm.inner_size"), heads)
    model.check_size("ssm.state_size", groups * key_dim)
    if remainder or heads % groups:
        raise model.unsupported("ssm.time_step_rank", f" as {heads}, with this ssm.inner_size and ssm.group_count")
    conv_size = model.size("ssm.conv_kernel")
    return {"heads": heads, "groups": groups, "key_dim": key_dim, "value_dim": value_dim, "conv_size": conv_size}


def _window_types(model: GGUFModel, period: int) -> list[str]:
    """The key is a flag for each layer, or a period whose last layer has full attention."""
    name = "attention.sliding_window_pattern"
    pattern = model.get(name, Count | list[bool | int], period)
    if isinstance(pattern, list):
        flags = model.by_layer(name, bool | int)
    else:
        flags = [not pattern or (index + 1) % pattern for index in range(model.num_layers)]
    return [SLIDING if flag else FULL for flag in flags]


def _window_rope(model: GGUFModel) -> Json:
    return {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", Positive, DEFAULT_BASE)}


def _gemma_query_scalar(config: Json, layers_of_27b: int) -> int:
    """No key holds it. It is the head's size, except in the 27B models, which llama.cpp knows by their depth."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    return int(config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"])
