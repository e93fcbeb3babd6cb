"""GGUF files that the gguf package writes: from tiny checkpoints, laid out as llama.cpp's converter lays them out."""

import functools
import json
import re
from dataclasses import dataclass, replace

import gguf
import numpy as np
from safetensors.numpy import load_file

from support.checkpoints import BOS, EOS, SPECIAL, TEMPLATE, VOCAB_SIZE, byte_level_tokenizer

Type = gguf.GGMLQuantizationType
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid", "nemotron_h_moe")
_PLUS_ONE = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe")
_KEYS = {  # each with the config's names for it, of which the first that is set counts
    "block_count": ["num_hidden_layers"],
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.key_length": ["head_dim"],
    "attention.value_length": ["head_dim"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps", "norm_eps", "layer_norm_epsilon"],
    "attention.sliding_window": ["sliding_window"],
    "attention.scale": ["attention_multiplier"],
    "attention.temperature_scale": ["llama_4_scaling_beta"],
    "attention.shared_kv_layers": ["num_kv_shared_layers"],
    "embedding_length_per_layer_input": ["hidden_size_per_layer_input"],
    "embedding_scale": ["embedding_multiplier"],
    "residual_scale": ["residual_multiplier"],
    "logit_scale": ["logits_scaling"],
    "attn_logit_softcapping": ["attn_logit_softcapping"],
    "final_logit_softcapping": ["final_logit_softcapping"],
    "rope.freq_base": ["rope_theta"],
    "expert_count": ["num_local_experts", "num_experts", "n_routed_experts"],
    "expert_used_count": ["num_experts_per_tok", "top_k_experts"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_feed_forward_length": [
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
    ],
    "expert_shared_count": ["n_shared_experts"],
    "expert_group_count": ["n_group"],
    "expert_group_used_count": ["topk_group"],
    "expert_weights_scale": ["routed_scaling_factor"],
    "expert_weights_norm": ["norm_topk_prob"],
    "leading_dense_block_count": ["first_k_dense_replace", "num_dense_layers"],
    "moe_latent_size": ["moe_latent_size"],
    "shortconv.l_cache": ["conv_L_cache"],
    "ssm.conv_kernel": ["linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel"],
    "ssm.state_size": ["linear_key_head_dim", "mamba_d_state", "ssm_state_size"],
    "ssm.group_count": ["linear_num_key_heads", "mamba_n_groups", "n_groups"],
    "ssm.time_step_rank": ["linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"],
}
_RESPELLINGS = {  # into the names that the package's table knows
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.(sinks|layer_scalar)$": r".\1.weight",
    r"\.expert_bias$": ".expert_bias.bias",
    r"\.e_score_correction_bias$": ".e_score_correction.bias",
    r"\.router\.scale$": ".router.proj.scale",
    r"\.router\.per_expert_scale$": ".experts.down_proj.scale",
    r"(experts\.\w+_proj)_bias$": r"\1.bias",
    r"(experts\.\w+_proj)$": r"\1.weight",
}
_EXPERT_KINDS = {"w1": "gate", "w3": "up", "w2": "down"}


@dataclass(frozen=True)
class Blocks:
    type: Type
    data: np.ndarray  # uint8, with a last axis of a row's bytes

    def floats(self):
        return gguf.quants.dequantize(self.data, self.type)


@dataclass(frozen=True)
class Contents:
    """A GGUF model, to be changed and written."""

    architecture: str
    keys: dict
    tensors: dict

    def with_keys(self, changes):
        """None removes a key."""
        return replace(self, keys={name: value for name, value in (self.keys | changes).items() if value is not None})

    def with_tensors(self, changes):
        return replace(
            self, tensors={name: data for name, data in (self.tensors | changes).items() if data is not None}
        )

    def with_random_blocks(self, types):
        """Gives each matrix whose name has one of these words random blocks of that word's type."""
        return self.with_tensors({
            name: random_blocks(kind, tensor.shape, seed)
            for seed, (name, tensor) in enumerate(self.tensors.items())
            for word, kind in types.items()
            if name.split(".")[-2:] == [word, "weight"]
        })  # fmt: skip

    def dequantized(self):
        return self.with_tensors(
            {name: data.floats() for name, data in self.tensors.items() if isinstance(data, Blocks)}
        )

    def write(self, path, **options):
        """Returns the path of the first file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for name, value in self.keys.items():
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            if isinstance(tensor, Blocks):
                writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
            else:
                writer.add_tensor(name, np.ascontiguousarray(tensor))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


@functools.cache
def _usable_blocks(kind):
    """Returns blocks of random bytes, less those whose scales make weights of an unlikely size."""
    blocks = np.random.default_rng(0).integers(256, size=(3000, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind == Type.NVFP4:
        blocks[:, :4] >>= 3
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.quants.dequantize(blocks, kind)).max(1)
    return blocks[(largest > 0.01) & (largest < 0.3)]


def random_blocks(kind, shape, seed=0):
    usable = _usable_blocks(kind)
    count = shape[-1] // gguf.GGML_QUANT_SIZES[kind][0]
    chosen = np.random.default_rng(seed).integers(len(usable), size=(*shape[:-1], count))
    return Blocks(kind, usable[chosen].reshape(*shape[:-1], -1))


def tokenizer_keys():
    """Returns the keys for `byte_level_tokenizer`."""
    model = json.loads(byte_level_tokenizer().to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    types = [gguf.TokenType.CONTROL if token in SPECIAL else gguf.TokenType.NORMAL for token in tokens]
    padding = range(len(tokens), VOCAB_SIZE)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{index}]" for index in padding],
        "tokenizer.ggml.token_type": [*map(int, types), *(int(gguf.TokenType.UNUSED) for _ in padding)],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": TEMPLATE,
    }


def converted(folder, architecture="llama", **keys):
    """Returns a checkpoint's contents in float32. `keys` are further ones of the architecture."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or {}
    config |= rope.get("full_attention", rope)
    config.setdefault("num_hidden_layers", len(config.get("layers_block_type", ())))
    config["head_dim"] = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    stated = {key: next((config[name] for name in names if config.get(name)), None) for key, names in _KEYS.items()}
    tensors = _tensors(load_file(folder / "model.safetensors"), architecture, config)
    rope_keys, rope_tensors = _rope(config)
    stated |= rope_keys | {"rope.freq_base_swa": rope.get("sliding_attention", {}).get("rope_theta")}
    stated["ssm.inner_size"] = next((data.shape[1] for name, data in tensors.items() if "ssm_out.w" in name), None)
    own_keys = {f"{architecture}.{name}": value for name, value in (stated | keys).items()}
    return Contents(architecture, tokenizer_keys(), rope_tensors | tensors).with_keys(own_keys)


def _rope(config):
    kind = config.get("rope_type")
    keys = {"rope.dimension_count": int(config["head_dim"] * config.get("partial_rotary_factor", 1))}
    original = config.get("original_max_position_embeddings")
    if kind in ("linear", "yarn", "longrope"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": config.get("factor")}
        keys["rope.scaling.original_context_length"] = original
        keys["rope.scaling.yarn_log_multiplier"] = config.get("mscale_all_dim")
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = float(np.sqrt(np.log(config["max_position_embeddings"]) / np.log(original)))
        return keys, {f"rope_factors_{end}.weight": np.float32(config[f"{end}_factor"]) for end in ("long", "short")}
    if kind == "llama3":
        turns = original / (2 * np.pi * config["rope_theta"] ** np.arange(0, 1, 2 / config["head_dim"]))
        kept = np.interp(turns, [config["low_freq_factor"], config["high_freq_factor"]], [0, 1])
        return keys, {"rope_freqs.weight": np.float32(1 / (kept + (1 - kept) / config["factor"]))}
    return keys, {}


def _tensors(stored, architecture, config):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    tensors = {}
    experts = {}
    for name, data in stored.items():
        if found := re.search(r"layers\.(\d+)\..*experts\.(\d+)\.(w\d|gate|up|down)", name):
            stack = f"blk.{found[1]}.ffn_{_EXPERT_KINDS.get(found[3], found[3])}_exps.weight"
            experts.setdefault(stack, {})[int(found[2])] = data
            continue
        for pattern, spelling in _RESPELLINGS.items():
            name = re.sub(pattern, spelling, name)
        if found := re.search(r"layers\.(\d+)\.(shared_mlp|block_sparse_moe)\.(in|out)put_linear", name):
            suffix = "_shexp" if found[2] == "shared_mlp" else "_exps"
            kinds = ("gate", "up") if found[3] == "in" else ("down",)
            halves = zip(kinds, np.split(data, len(kinds), axis=-2), strict=True)
            tensors |= {f"blk.{found[1]}.ffn_{kind}{suffix}.weight": half for kind, half in halves}
        elif architecture == "gpt-oss" and (found := re.search(r"(\d+)\.mlp\.experts\.(\w+)_proj(\.\w+)", name)):
            data = data.swapaxes(1, -1)
            kinds = found[2].split("_")
            for index, kind in enumerate(kinds):
                tensors[f"blk.{found[1]}.ffn_{kind}_exps{found[3]}"] = data[:, index :: len(kinds)]
        else:
            gguf_name = table.get_name(name, try_suffixes=(".weight", ".bias", ".scale"))
            assert gguf_name, name
            tensors[gguf_name] = _as_stored(name, data, architecture, config)
    return tensors | {name: np.stack([stack[index] for index in sorted(stack)]) for name, stack in experts.items()}


def _as_stored(name, data, architecture, config):
    if architecture in _INTERLEAVED and re.search(r"\.[qk]_proj\.", name):
        halves = data.reshape(-1, 2, config["head_dim"] // 2, *data.shape[1:])
        return np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(data.shape)
    if architecture in _PLUS_ONE and name.endswith("norm.weight") and "linear_attn" not in name:
        return data + 1
    if name.endswith("A_log"):
        data = -np.exp(data)
    if "conv" in name and data.ndim == 3:
        data = data[:, 0]
    if "linear_attn" not in name or "norm" in name:
        return data
    # Each key head's first value head, then each one's second, and so on.
    heads = config["linear_num_value_heads"]
    per_key_head = heads // config["linear_num_key_heads"]
    order = sorted(range(heads), key=lambda head: head % per_key_head)
    axis = int("out_proj" in name)
    width = 1 if data.shape[axis] == heads else config["linear_value_head_dim"]
    start = data.shape[axis] - heads * width
    return data.take([*range(start), *(start + head * width + i for head in order for i in range(width))], axis)
