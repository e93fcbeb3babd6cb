"""Tiny random checkpoints, with real tokenizers trained on a few lines."""

import copy
import functools
import json

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL = ["<unk>", "<s>", "</s>", "<tool>"]
BOS = 1
EOS = 2
TOOL = 3
VOCAB_SIZE = 421  # above the tokenizers' sizes, so the model has padding rows
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
CORPUS = [
    "the quick brown fox jumps over the lazy dog and then rests in the shade of an old tree",
    "a stream of tokens becomes a stream of text, one piece after another\n\nand it stops here",
    "naïve café señor 日本語 привет",
] * 3
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"vision_config": _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 8}}
_WRAPPERS = {
    "qwen3_vl_text": ("qwen3_vl", _QWEN_TOWER),
    "qwen3_vl_moe_text": ("qwen3_vl_moe", _QWEN_TOWER),
    "muse_glimmer_text": ("muse_glimmer", {"vision_config": _TOWER, "out_hidden_size": 32, "projector_hidden_size": 8}),
}


@functools.cache
def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([*CORPUS, *["\n\n"] * 20], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


@functools.cache
def sentencepiece_tokenizer():
    """Returns a tokenizer like Llama 2's: ▁ for a space, byte fallback, and the first space stripped."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS[:2], trainers.BpeTrainer(vocab_size=120))
    model = json.loads(trained.to_str())["model"]
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, [tuple(pair) for pair in model["merges"]], byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def random_model(config, auto_class=AutoModelForCausalLM):
    """Returns a model in which every weight matters. A text model with no head of its own gets its wrapper."""
    if config.model_type in _WRAPPERS:
        wrapper, options = _WRAPPERS[config.model_type]
        is_tied = config.to_dict().get("tie_word_embeddings", False)
        config = AutoConfig.for_model(wrapper, text_config=config.to_dict(), tie_word_embeddings=is_tied, **options)
        config.initializer_range = config.text_config.initializer_range
        auto_class = AutoModelForImageTextToText
    model = auto_class.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # so that a state lasts for many tokens
            tensor.copy_(torch.empty_like(tensor).uniform_(0.02, 0.5).log())
        elif tensor.is_floating_point() and (tensor.ndim == 1 or name.endswith("_bias")):
            tensor += 0.2 * torch.randn_like(
                tensor
            )  # norms start at one and biases at zero, which would hide their misuse
    return model.eval()


def tiny_config(model_type, **config):
    sizes = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,  # large enough that attention and position visibly matter
        "tie_word_embeddings": False,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    return AutoConfig.for_model(model_type, **copy.deepcopy(sizes | config))


def make_checkpoint(
    folder,
    model_type="llama",
    dtype=torch.float32,
    template=TEMPLATE,
    shard_size="1GB",
    auto_class=AutoModelForCausalLM,
    **config,
):
    torch.manual_seed(0)
    model = random_model(tiny_config(model_type, **config), auto_class)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer(), bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in values.items() if name not in drop}))


def make_adapter(folder, model, **config):
    """Saves a random LoRA adapter for `model`, and changes `model` in doing so."""
    import peft

    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"lora_alpha": 6, "init_lora_weights": False} | config))
    adapted.save_pretrained(folder)
    return folder
