"""Tiny embedders and rerankers, saved by sentence-transformers."""

import numpy as np
from tokenizers import Tokenizer, processors
from transformers import AutoModel, PreTrainedTokenizerFast

from support.checkpoints import BOS, EOS, byte_level_tokenizer, make_checkpoint

PAD = "<unk>"
PAIR_TEMPLATE = (
    "<s>{{ (messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first) or 'judge' }}"
    "{% for m in messages if m.role != 'system' %} [{{ m.role }}] {{ m.content }}{% endfor %}{{ mood }}</s>"
    "{% if add_generation_prompt %} the answer{% endif %}"
)
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
ENCODERS = {  # beside BERT and RoBERTa, with what each one's config needs
    "mpnet": {"num_key_value_heads": None, "pad_token_id": 1},
    "distilbert": {"hidden_dim": 100},
    "modernbert": _WINDOWS | {"local_attention": 8, "head_dim": None, "cls_token_id": BOS, "sep_token_id": EOS},
    "gemma3_text": _WINDOWS | {"sliding_window": 8, "use_bidirectional_attention": True},  # EmbeddingGemma
}


def base_checkpoint(folder, model_type, auto_class=AutoModel, single="<s> $A </s>", tokenizer=None, **config):
    """Saves a tiny model. `single` is the tokenizer's frame for one text, and `tokenizer` has its other keywords."""
    heads = {"num_key_value_heads": None if "bert" in model_type else 2, "head_dim": 12}
    config = {"pad_token_id": 0, "num_labels": 1} | heads | ENCODERS.get(model_type, {}) | config
    config = {name: value for name, value in config.items() if (name, value) != ("head_dim", None)}
    make_checkpoint(folder, model_type, template=None, auto_class=auto_class, **config)
    backend = Tokenizer.from_str(byte_level_tokenizer().to_str())
    second = 1 if model_type == "bert" else 0
    pair = f"<s> $A </s> $B:{second} </s>:{second}"
    backend.post_processor = processors.TemplateProcessing(single, pair, [("<s>", BOS), ("</s>", EOS)])
    names = ["input_ids", "attention_mask", *["token_type_ids"] * second]
    keywords = {"pad_token": PAD, "bos_token": "<s>", "eos_token": "</s>", "model_input_names": names}
    PreTrainedTokenizerFast(tokenizer_object=backend, **keywords | (tokenizer or {})).save_pretrained(folder)
    return folder


def vectors(results):
    return np.array([result.embedding for result in results], np.float32)


def scores(rankings):
    """Returns the scores in the documents' order."""
    return [ranking.relevance_score for ranking in sorted(rankings, key=lambda ranking: ranking.index)]
