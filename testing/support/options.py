"""Quick comparisons with a reference library, for tests that try many options of a checkpoint."""

import inspect

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from continuo import Engine
from support.checkpoints import random_model
from support.engines import largest_logprob_error, random_prompt

GREEDY = {"temperature": 0, "max_tokens": 2, "ignore_eos": True, "logprobs": 5}
VOCAB_SIZE = 96
PROMPT = random_prompt(24, vocab_size=VOCAB_SIZE)
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def small_model(model_type="llama", auto_class=AutoModelForCausalLM, **config):
    defaults = AutoConfig.for_model(model_type)
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "moe_intermediate_size": 32}
    sizes |= {"num_local_experts": config.get("n_routed_experts", 3), "num_experts_per_tok": 2}
    sizes = {name: size for name, size in sizes.items() if name in defaults.attribute_map or name in vars(defaults)}
    torch.manual_seed(0)
    return random_model(AutoConfig.for_model(model_type, **SIZES | sizes | config), auto_class)


def saved(folder, model_type="llama", **config):
    small_model(model_type, **config).save_pretrained(folder)
    return folder


def small_engine(folder, **settings):
    quick = {"dtype": "float32", "skip_tokenizer_init": True, "kv_cache_tokens": 512, "threads": 1}
    return Engine(folder, **{"orchestrator": "inline"} | quick | settings)


def error_against(oracle, folder, **settings):
    with small_engine(folder, **settings) as engine:
        return largest_logprob_error(oracle, engine.generate(PROMPT, GREEDY)[0])


def edit_tensors(path, changes):
    """Applies `changes` to a safetensors file. None removes a tensor."""
    tensors = {name: tensor.clone() for name, tensor in (load_file(path) | changes).items() if tensor is not None}
    save_file(tensors, path.with_suffix(".new"), {"format": "pt"})
    path.with_suffix(".new").replace(path)


def parameter_names(function):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD} - {"self"}
