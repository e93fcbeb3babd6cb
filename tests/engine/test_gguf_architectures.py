"""Each GGUF architecture, with transformers on the source checkpoint as the oracle."""

import numpy as np
import pytest
import torch
from transformers import AutoModel

from continuo.engine.checkpoint.gguf.architectures import ARCHITECTURES
from support.checkpoints import make_adapter, make_checkpoint
from support.engines import answers, inline, largest_logprob_error, load_oracle, random_prompt
from support.families import CONFIGS
from support.gguf_files import Type, converted
from support.options import small_engine

GREEDY = {"temperature": 0, "max_tokens": 3, "ignore_eos": True, "logprobs": 5}
PROMPT = [random_prompt(140)]  # past the windows, and past LongRoPE's original length
YARN = CONFIGS["llama"]["rope_parameters"]
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MINISTRAL3 = YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
SPARSE = {"mlp_only_layers": [], "norm_topk_prob": True}
HEADS = {"linear_num_value_heads": 6}
NO_WINDOW = {"attention.sliding_window": None}
GEMMA4_KEYS = {
    "attention.sliding_window_pattern": [True, False] * 2,
    "attention.head_count_kv": [2, 1] * 2,
    "feed_forward_length": [100, 100, 200, 200],
    **dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], 32),
    **dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"], 16),
}


def case(architecture, model_type, config=None, keys=None, is_slow=False):
    marks = [pytest.mark.slow] * is_slow
    return pytest.param(architecture, model_type, config or {}, keys or {}, marks=marks, id=model_type)


CASES = [
    case("llama", "llama", {"attention_bias": True, "mlp_bias": True}, NO_WINDOW),
    case("llama", "llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}, NO_WINDOW),
    case("llama", "mistral", {"sliding_window": None, "head_dim": 16}, is_slow=True),
    case("llama", "mixtral", {"sliding_window": None}),
    case("mistral3", "ministral3", {"rope_parameters": MINISTRAL3}, is_slow=True),
    case("smollm3", "smollm3", {"use_sliding_window": False}, {"attention.rope_pattern": [True, False], **NO_WINDOW}),
    case("phi3", "phi3"),
    case("qwen2", "qwen2", {"use_sliding_window": False}, is_slow=True),
    case("qwen3", "qwen3", is_slow=True),
    case("qwen3moe", "qwen3_moe", SPARSE),
    case("qwen35", "qwen3_5_text", HEADS, is_slow=True),
    case("qwen35moe", "qwen3_5_moe_text", HEADS),
    case("gemma", "gemma", {"head_dim": 16, "tie_word_embeddings": True}, is_slow=True),
    case("gemma2", "gemma2", {"query_pre_attn_scalar": 16}, is_slow=True),
    case("gemma3", "gemma3_text", {"query_pre_attn_scalar": 16}, {"attention.sliding_window_pattern": 2}),
    case("gemma4", "gemma4_text", keys=GEMMA4_KEYS),
    case("gpt-oss", "gpt_oss", {"swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": False}}),
    case("granite", "granite", is_slow=True),
    case("granitemoe", "granitemoe", is_slow=True),
    case("granitehybrid", "granitemoehybrid", keys={"rope.scaling.finetuned": False}),
    case("nemotron_h_moe", "nemotron_h", keys={"rope.dimension_count": None}, is_slow=True),
    case("lfm2", "lfm2", keys={"feed_forward_length": 72}, is_slow=True),
    case("lfm2moe", "lfm2_moe", {"routed_scaling_factor": 1.0, "tie_word_embeddings": True}),
    case("glm4moe", "glm4_moe", is_slow=True),
    case("minimax-m2", "minimax_m2", is_slow=True),
]


def generated(path, params=GREEDY, **settings):
    with small_engine(path, **settings) as engine:
        return engine.generate(PROMPT, params)


@pytest.mark.parametrize(("architecture", "model_type", "config", "keys"), CASES)
def test_an_architecture_answers_as_its_source(tmp_path, architecture, model_type, config, keys):
    folder = make_checkpoint(tmp_path / "source", model_type, **CONFIGS.get(model_type, {}) | config)
    contents = converted(folder, architecture, **keys)
    if architecture == "gemma4":
        contents = contents.with_tensors({"rope_freqs.weight": np.float32([1] * 4 + [1e30] * 12)})
    (result,) = generated(contents.write(tmp_path / "model.gguf"))
    assert largest_logprob_error(load_oracle(folder), result) < 5e-5


def test_overrides_give_mistral_the_window_that_its_file_leaves_out(tmp_path):
    folder = make_checkpoint(tmp_path, "mistral", sliding_window=70)
    path = converted(folder, **NO_WINDOW).write(tmp_path / "model.gguf")
    overrides = {"model_type": "mistral", "sliding_window": 70}
    assert answers(generated(path, hf_overrides=overrides)) == answers(generated(folder))


def test_gemma4s_table_for_each_layer_keeps_its_values(tmp_path):
    folder = make_checkpoint(tmp_path, "gemma4_text", **CONFIGS["gemma4_text"] | {"hidden_size_per_layer_input": 256})
    contents = converted(folder, "gemma4", **GEMMA4_KEYS).with_random_blocks({"per_layer_token_embd": Type.Q5_K})
    path = contents.write(tmp_path / "a.gguf")
    expected = generated(contents.dequantized().write(tmp_path / "b.gguf"), kernels="reference", dtype="auto")
    assert answers(generated(path, kernels="reference", dtype="auto")) == answers(expected)
    assert generated(path)[0].token_ids == expected[0].token_ids


def test_every_architecture_is_tested_or_shares_its_row():
    tested = {ARCHITECTURES[case.values[0]] for case in CASES}
    assert set(ARCHITECTURES.values()) == tested


def test_fused_tensors_and_layers_that_only_draft_change_nothing(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3_5_moe_text", **CONFIGS["qwen3_5_moe_text"] | HEADS)
    plain = converted(folder, "qwen35moe")
    fused = plain.with_keys({"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1})
    fused = fused.with_tensors({"blk.2.nextn.enorm.weight": np.ones(72, np.float32)})
    for layer, name, parts in [
        (0, "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        (0, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        (1, "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        (1, "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
    ]:
        names = [f"blk.{layer}.{part}.weight" for part in parts]
        whole = np.concatenate([plain.tensors[part] for part in names], axis=-2)
        fused = fused.with_tensors(dict.fromkeys(names) | {f"blk.{layer}.{name}.weight": whole})
    assert answers(generated(fused.write(tmp_path / "a.gguf"))) == answers(generated(plain.write(tmp_path / "b.gguf")))


def test_qwen3_next_has_its_heads_in_order_and_its_steps_by_key_head(tmp_path):
    """Its file differs from Qwen3.5's only in that, so with one value head for each key head they are one model."""
    sizes = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    folder = make_checkpoint(tmp_path, "qwen3_5_moe_text", **CONFIGS["qwen3_5_moe_text"] | sizes)
    contents = converted(folder, "qwen35moe")
    names = ["blk.0.ssm_beta.weight", "blk.0.ssm_alpha.weight"]
    by_key_head = np.stack([contents.tensors[name] for name in names], axis=1).reshape(8, -1)
    keys = {name.replace("qwen35moe", "qwen3next"): value for name, value in contents.keys.items()}
    tensors = contents.with_tensors(dict.fromkeys(names) | {"blk.0.ssm_ba.weight": by_key_head}).tensors
    (result,) = generated(type(contents)("qwen3next", keys, tensors).write(tmp_path / "next.gguf"))
    assert largest_logprob_error(load_oracle(folder), result) < 5e-5


def test_an_adapter_for_state_layers_applies_unless_their_heads_are_in_the_files_order(tmp_path):
    sizes = {"linear_num_value_heads": 8, "linear_value_head_dim": 32}
    folder = make_checkpoint(tmp_path / "source", "qwen3_5_text", **CONFIGS["qwen3_5_text"] | sizes)
    oracle = load_oracle(folder)
    adapters = {"a": make_adapter(tmp_path / "a", oracle, target_modules=["in_proj_z", "out_proj"])}
    contents = converted(folder, "qwen35")
    (result,) = generated(contents.write(tmp_path / "a.gguf"), GREEDY | {"lora": "a"}, lora_modules=adapters)
    assert largest_logprob_error(oracle, result) < 5e-5
    with pytest.raises(ValueError, match="the adapter 'a' changes linear_attn"):
        generated(contents.with_random_blocks({"ssm_out": Type.Q4_K}).write(tmp_path / "b.gguf"), lora_modules=adapters)


def test_a_file_with_a_pooling_type_embeds(tiny, tmp_path):
    with inline(converted(tiny, pooling_type=3).write(tmp_path / "embedder.gguf"), dtype="float32") as engine:
        ids = engine.tokenize("the quick fox")
        (result,) = engine.embed("the quick fox")
    last = AutoModel.from_pretrained(tiny)(torch.tensor([ids])).last_hidden_state[0, -1].detach()
    assert np.allclose(result.embedding, last / last.norm(), atol=1e-5)
