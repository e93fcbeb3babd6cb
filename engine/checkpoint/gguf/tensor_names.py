"""transformers' name for each of a GGUF model's tensors, by the `model_type` that the model runs as.

A key is a tensor's whole name, or a module's, which stands for its weight and its bias. Keys that have one value are
joined in the order that they are listed.
"""

from typing import NamedTuple

from continuo.engine.checkpoint.gguf.index import ANY_EXPERT

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}


class TensorNames(NamedTuple):
    in_layer: dict[str, str]
    outer: dict[str, str] = _OUTER


def _attention(module: str = "self_attn") -> dict[str, str]:
    return {f"attn_{kind}": f"{module}.{kind[0]}_proj" for kind in ("q", "k", "v", "output")}


def _mlp(module: str, suffix: str = "") -> dict[str, str]:
    return {f"ffn_{kind}{suffix}": f"{module}.{kind}_proj" for kind in ("gate", "up", "down")}


def _experts(module: str) -> dict[str, str]:
    return {"ffn_gate_inp": f"{module}.gate", **_mlp(f"{module}.experts.{ANY_EXPERT}", "_exps")}


def _state(module: str) -> dict[str, str]:
    names = {"ssm_conv1d": "conv1d", "ssm_dt.bias": "dt_bias", "ssm_a": "A_log", "ssm_norm": "norm"}
    return {stored: f"{module}.{name}" for stored, name in names.items()} | {"ssm_out": f"{module}.out_proj"}


def _mamba(module: str) -> dict[str, str]:
    return _state(module) | {"ssm_in": f"{module}.in_proj", "ssm_d": f"{module}.D"}


_BLOCK = {"attn_norm": "input_layernorm", **_attention(), **_mlp("mlp"), **_experts("mlp")}
_QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_LLAMA = _BLOCK | {"ffn_norm": "post_attention_layernorm"}
_WITH_POST_NORM = _BLOCK | {"post_attention_norm": "post_attention_layernorm"}
_PHI3 = {
    "attn_norm": "input_layernorm",
    **dict.fromkeys(["attn_q", "attn_k", "attn_v"], "self_attn.qkv_proj"),
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **dict.fromkeys(["ffn_gate", "ffn_up"], "mlp.gate_up_proj"),
    "ffn_down": "mlp.down_proj",
}
_QWEN3_5 = {
    **_WITH_POST_NORM,
    **_QK_NORMS,
    **_state("linear_attn"),
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    **_mlp("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_GEMMA2 = _WITH_POST_NORM | {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = {
    **_GEMMA2,
    **_QK_NORMS,
    **_mlp(f"experts.{ANY_EXPERT}", "_exps"),
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_GEMMA4_OUTER = {
    **_OUTER,
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_GPT_OSS = {
    "attn_norm": "input_layernorm",
    **_attention(),
    "attn_sinks.weight": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.router",
    **dict.fromkeys(["ffn_gate_exps.weight", "ffn_up_exps.weight"], "mlp.experts.gate_up_proj"),
    **dict.fromkeys(["ffn_gate_exps.bias", "ffn_up_exps.bias"], "mlp.experts.gate_up_proj_bias"),
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
}
_GRANITE_HYBRID = {
    **_LLAMA,
    **_mamba("mamba"),
    **dict.fromkeys(["ffn_gate", "ffn_up", "ffn_gate_shexp", "ffn_up_shexp"], "shared_mlp.input_linear"),
    **dict.fromkeys(["ffn_down", "ffn_down_shexp"], "shared_mlp.output_linear"),
}
_NEMOTRON = {
    "attn_norm": "norm",
    **_attention("mixer"),
    **_mamba("mixer"),
    **_mlp("mixer"),
    **_experts("mixer"),
    **_mlp("mixer.shared_experts", "_shexp"),
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_NEMOTRON_OUTER = _OUTER | {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}
_LFM2 = {
    "attn_norm": "operator_norm",
    **_attention(),
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    **_experts("feed_forward"),
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_LFM2_OUTER = _OUTER | dict.fromkeys(["token_embd_norm", "output_norm"], "model.embedding_norm")
_GLM = {
    **_WITH_POST_NORM,
    **_QK_NORMS,
    **_mlp("mlp.shared_experts", "_shexp"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}

TENSOR_NAMES = {
    **dict.fromkeys(["llama", "mixtral", "ministral3", "smollm3", "qwen2"], TensorNames(_LLAMA)),
    **dict.fromkeys(["granite", "granitemoe"], TensorNames(_LLAMA)),
    **dict.fromkeys(["qwen3", "qwen3_moe"], TensorNames(_LLAMA | _QK_NORMS)),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], TensorNames(_QWEN3_5)),
    "phi3": TensorNames(_PHI3),
    "gemma2": TensorNames(_GEMMA2),
    "gemma3_text": TensorNames(_GEMMA2 | _QK_NORMS),
    "gemma4_text": TensorNames(_GEMMA4, _GEMMA4_OUTER),
    "gpt_oss": TensorNames(_GPT_OSS),
    "granitemoehybrid": TensorNames(_GRANITE_HYBRID),
    "nemotron_h": TensorNames(_NEMOTRON, _NEMOTRON_OUTER),
    **dict.fromkeys(["lfm2", "lfm2_moe"], TensorNames(_LFM2, _LFM2_OUTER)),
    "glm4_moe": TensorNames(_GLM),
    "minimax_m2": TensorNames(_LLAMA | _QK_NORMS | {"exp_probs_b.bias": "mlp.e_score_correction_bias"}),
}
