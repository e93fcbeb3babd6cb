"""The fates of the keys in a checkpoint's tokenizer files.

transformers builds the tokenizer, and hands each key of tokenizer_config.json and special_tokens_map.json to its class.
So a key that is not listed, such as BERT's `do_lower_case`, is honoured there, and `tokenizer_spec` checks the result.
"""

from continuo.configs.fates import HONOURED, Fates, no_effect, refused

FROM_GGUF = "converted_from_gguf"  # a key of the tokenizer_config.json that gguf/vocabulary.py writes

_NEVER_PADDED = no_effect("no prompt is padded")
_ONLY_ON_REQUEST = no_effect("transformers, too, cuts a text only as each call asks")
_BOOKKEEPING = no_effect("it records where the tokenizer came from")
_FOUND_BY_NAME = no_effect("transformers finds the files by their usual names")

CONFIG_KEYS: Fates = {
    # Which class is built, and from what.
    **dict.fromkeys(["tokenizer_class", "auto_map", "init_inputs", "fast_tokenizer_files"], HONOURED),
    **dict.fromkeys(["vocab", "merges", "unk_id", "tokenizer_object", "post_processor"], HONOURED),
    **dict.fromkeys(["legacy", "add_prefix_space", "fix_mistral_regex", "_spm_precompiled_charsmap"], HONOURED),
    # Added and special tokens. added_tokens.json and special_tokens_map.json are older forms of these.
    **dict.fromkeys(["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token"], HONOURED),
    **dict.fromkeys(["mask_token", "extra_special_tokens", "additional_special_tokens"], HONOURED),
    **dict.fromkeys(["model_specific_special_tokens", "added_tokens_decoder", "split_special_tokens"], HONOURED),
    **dict.fromkeys(["add_bos_token", "add_eos_token"], HONOURED),
    # Chat.
    **dict.fromkeys(["chat_template", "chat_control_tokens", "sanitize_control_tokens"], HONOURED),
    "response_template": HONOURED,
    "response_schema": no_effect("it is response_template's forerunner, and the chat template shows the same"),
    # Models that pool read these. For the others they only make transformers warn.
    **dict.fromkeys(["model_max_length", "max_len", "truncation_side", "model_input_names"], HONOURED),
    # `detokenize` follows these. Generated text is streamed, and has the spaces that the model wrote.
    "clean_up_tokenization_spaces": HONOURED,
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": HONOURED,
    **dict.fromkeys(["padding_side", "pad_token_type_id", "pad_to_multiple_of"], _NEVER_PADDED),
    **dict.fromkeys(["tokenizer_padding", "_json_padding"], _NEVER_PADDED),
    **dict.fromkeys(["max_length", "stride", "truncation_strategy"], _ONLY_ON_REQUEST),
    **dict.fromkeys(["tokenizer_truncation", "_json_truncation"], _ONLY_ON_REQUEST),
    **dict.fromkeys(["name_or_path", "is_local", "local_files_only", "files_loaded", "backend"], _BOOKKEEPING),
    **dict.fromkeys(["processor_class", "tokenizer"], _BOOKKEEPING),
    **dict.fromkeys(["tokenizer_file", "vocab_file", "merges_file"], _FOUND_BY_NAME),
    "verbose": no_effect("it only makes transformers log more"),
    "gguf_file": refused("save the tokenizer as a tokenizer.json"),
}

# The parts of tokenizer.json. The tokenizers library runs them, and refuses any other.
FILE_KEYS: Fates = {
    **dict.fromkeys(["version", "added_tokens", "normalizer", "pre_tokenizer", "model"], HONOURED),
    **dict.fromkeys(["post_processor", "decoder"], HONOURED),
    "truncation": HONOURED,  # its direction, as `truncation_side`
    "padding": _NEVER_PADDED,
}

# The same library reads the rest of the model's keys.
_AT_RANDOM = "it tokenises at random, for training; set it to null"
MODEL_KEYS: Fates = {
    "dropout": refused(_AT_RANDOM, unless=(0,)),
    "alpha": refused(_AT_RANDOM, unless=(0,)),
}
