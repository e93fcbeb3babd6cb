"""The fate of each module and key in sentence-transformers' files. One that is not listed is refused."""

from continuo.configs.fates import HONOURED, Fates, no_effect, refused

LISTED_VERSION = (6, 3)  # these tables have every key that sentence-transformers reads, up to this version

_SPARSE = refused("it gives sparse vectors")
_PER_TOKEN = refused("it gives a vector for each token")
_NO_TRANSFORMER = refused("it takes the place of a transformer")
_BEFORE_POOLING = refused("it changes hidden states before pooling")
NOT_READ = no_effect("sentence-transformers does not read it from this file")
_ONLY_TEXT = no_effect("inputs are text")
_NO_PADDING = no_effect("nothing is padded")

MODULES: Fates = {
    "Transformer": HONOURED,
    "Pooling": HONOURED,
    "Dense": HONOURED,
    "LayerNorm": HONOURED,
    "Normalize": HONOURED,
    "LogitScore": HONOURED,
    "Dropout": no_effect("it acts only in training"),
    "MLMTransformer": _SPARSE,
    "SpladePooling": _SPARSE,
    "SparseAutoEncoder": _SPARSE,
    "SparseStaticEmbedding": _SPARSE,
    "MultiVectorMask": _PER_TOKEN,
    "HierarchicalTokenPooling": _PER_TOKEN,
    "LambdaTokenPooling": _PER_TOKEN,
    "Router": refused("it gives queries and documents modules of their own"),
    "BoW": _NO_TRANSFORMER,
    "CLIPModel": _NO_TRANSFORMER,
    "StaticEmbedding": _NO_TRANSFORMER,
    "WordEmbeddings": _NO_TRANSFORMER,
    "CNN": _BEFORE_POOLING,
    "LSTM": _BEFORE_POOLING,
    "WeightedLayerPooling": _BEFORE_POOLING,
    "WordWeights": _BEFORE_POOLING,
}

# An entry of modules.json.
ENTRY: Fates = {
    "type": HONOURED,
    "path": HONOURED,
    "idx": no_effect("modules run in the order of the list"),
    "name": no_effect("it is a label"),
    "kwargs": no_effect("it passes a caller's keywords to a module, and those that run here take none"),
}

# config_sentence_transformers.json. Publishers add notes to it, so any other key is refused only from a later version.
MODEL: Fates = {
    "model_type": refused(
        "only a SentenceTransformer or a CrossEncoder runs", unless=("SentenceTransformer", "CrossEncoder")
    ),
    "prompts": HONOURED,
    "default_prompt_name": HONOURED,
    "similarity_fn_name": HONOURED,
    "truncate_dim": HONOURED,
    "activation_fn": HONOURED,
    "requirements": HONOURED,
    "keep_in_fp32_modules": no_effect("it sets a precision, as --dtype does"),
    "__version__": no_effect("it says what saved the model"),
}

# The object `sentence_transformers` in an older CrossEncoder's config.json.
LEGACY_CROSS_ENCODER: Fates = {"activation_fn": HONOURED, "version": no_effect("it says what saved the model")}

# sentence_bert_config.json
TRANSFORMER: Fates = {
    "transformer_task": HONOURED,
    "modality_config": HONOURED,
    "module_output_name": HONOURED,
    "max_seq_length": HONOURED,
    "query_length": HONOURED,
    "document_length": HONOURED,
    "do_lower_case": HONOURED,
    "processing_kwargs": HONOURED,
    "model_kwargs": HONOURED,
    "model_args": HONOURED,
    "config_kwargs": HONOURED,
    "config_args": HONOURED,
    "processor_kwargs": HONOURED,
    "tokenizer_args": HONOURED,
    "unpad_inputs": _NO_PADDING,
    "backend": NOT_READ,
    "cache_dir": no_effect("it says where files are downloaded to"),
    "query_expansion": refused("it is for models that give a vector for each token"),
    "tokenizer_name_or_path": refused("save that tokenizer in the model's folder, and remove the key"),
}

# The keywords that sentence_bert_config.json has for transformers' loaders.
_TRUST = {"trust_remote_code": no_effect("a file cannot grant it")}
MODEL_KWARGS: Fates = _TRUST | {
    "dtype": no_effect("--dtype sets the precision"),
    "torch_dtype": no_effect("--dtype sets the precision"),
    "attn_implementation": no_effect("it chooses a kernel"),
    "add_pooling_layer": no_effect("that layer's output is not used"),
    "use_cache": no_effect("it saves work in generation"),
    **dict.fromkeys(("device_map", "low_cpu_mem_usage", "use_safetensors"), no_effect("it says how weights load")),
}
TOKENIZER_KWARGS: Fates = _TRUST | {
    "model_max_length": HONOURED,
    "truncation_side": HONOURED,
    "use_fast": no_effect("transformers does not read it any more"),
    "padding_side": _NO_PADDING,
}

# Its processing_kwargs, and the objects in them.
PROCESSING: Fates = {
    "common": HONOURED,
    "text": HONOURED,
    "chat_template": HONOURED,
    "audio": _ONLY_TEXT,
    "image": _ONLY_TEXT,
    "video": _ONLY_TEXT,
}
TEXT_PROCESSING: Fates = {
    "max_length": HONOURED,
    "add_special_tokens": HONOURED,
    "truncation": refused("the longer text of a pair is cut first", unless=(True, "longest_first")),
    "padding": refused("nothing is padded", unless=(True, False, "longest", "do_not_pad")),
    "padding_side": _NO_PADDING,
    "pad_to_multiple_of": _NO_PADDING,
    "return_tensors": no_effect("it chooses a container"),
    "logits_to_keep": no_effect("only the last token's logits are scored"),
}
# Any other key is a variable of the template.
TEMPLATE_PROCESSING: Fates = {
    **TEXT_PROCESSING,
    "restore_suffix": HONOURED,
    "add_special_tokens": refused(unless=(False,)),
    "chat_template": refused("save the template as chat_template.jinja"),
    "continue_final_message": refused(unless=(False,)),
    "messages": refused(),
    "tokenizer_kwargs": refused(unless=({},)),
}
MODALITY: Fates = {
    "method": refused(unless=("forward",)),
    "method_output_name": HONOURED,
    "format": refused(unless=("auto", "flat", "structured")),
}

LEGACY_POOLING_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_WIDTH = no_effect("the width follows from the module before")
_NAMES = {"module_input_name": HONOURED, "module_output_name": HONOURED}

# Each other module's config.json.
MODULE_CONFIGS: dict[str, Fates] = {
    "Pooling": {
        "pooling_mode": HONOURED,
        **dict.fromkeys(LEGACY_POOLING_MODES, HONOURED),
        "include_prompt": HONOURED,
        "embedding_dimension": _WIDTH,
        "word_embedding_dimension": _WIDTH,
    },
    "Dense": {
        **_NAMES,
        "in_features": _WIDTH,
        "out_features": HONOURED,
        "bias": HONOURED,
        "activation_function": HONOURED,
        "use_residual": HONOURED,
    },
    "LayerNorm": {"dimension": _WIDTH},
    "Normalize": _NAMES,
    "LogitScore": {"true_token_id": HONOURED, "false_token_id": HONOURED, "module_input_name": HONOURED},
    "Dropout": {"dropout": no_effect("it acts only in training")},
}
