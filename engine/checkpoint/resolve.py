"""Asks transformers, the authority on both, what a checkpoint's config and tokenizer mean."""

from pathlib import Path
from typing import Any

from continuo.configs.files import read_json
from continuo.configs.model import ModelDescription, TokenizerSpec
from continuo.engine.checkpoint.architecture import Wishes, shape_of_model
from continuo.engine.checkpoint.shapes import check_rope_type

_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def resolve(folder: Path, trust_remote_code: bool, with_tokenizer: bool, wishes: Wishes) -> ModelDescription:
    config = _load_config(folder)
    shape = shape_of_model(folder, config, wishes)
    tokenizer: Any = _load_tokenizer(folder, trust_remote_code) if with_tokenizer else None
    generation_file = folder / "generation_config.json"
    generation = read_json(generation_file) if generation_file.is_file() else {}
    eos = [getattr(own, "eos_token_id", None) for own in (tokenizer, config, config.get_text_config())]
    eos_ids = {i for ids in [*eos, generation.get("eos_token_id")] for i in (ids if isinstance(ids, list) else [ids])}
    return ModelDescription(
        shape=shape,
        tokenizer=_tokenizer_spec(tokenizer, folder) if with_tokenizer else None,
        eos_token_ids=tuple(sorted(i for i in eos_ids if isinstance(i, int) and 0 <= i < shape.vocab_size)),
        sampling_defaults=_sampling_defaults(generation),
    )


def _load_config(folder: Path) -> Any:
    stored = read_json(folder / "config.json")
    check_rope_type(stored)
    from transformers import CONFIG_MAPPING

    if not isinstance(kind := stored.get("model_type"), str) or kind not in CONFIG_MAPPING:
        name = ", ".join(map(str, stored.get("architectures") or [kind]))
        raise ValueError(f"the architecture {name} is not supported: transformers has no model_type {kind!r}")
    try:
        return CONFIG_MAPPING[kind].from_pretrained(folder)
    except Exception as error:  # its validators raise many types
        raise ValueError(f"transformers cannot read {folder / 'config.json'}: {error}") from error


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    # Given no vocabulary, transformers makes up an empty one rather than failing.
    if not any(next(folder.glob(name), None) for name in ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")):
        raise ValueError(
            f"{folder} has no tokenizer: expected tokenizer.json, tokenizer.model or vocab.json. "
            "With --skip-tokenizer-init it takes token ids alone."
        )
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise ValueError(f"transformers cannot load the tokenizer in {folder}: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} is not supported: it is not built on the tokenizers library")
    return tokenizer


def _tokenizer_spec(tokenizer: Any, folder: Path) -> TokenizerSpec:
    template = tokenizer.chat_template
    if (processors := folder / "chat_template.json").is_file():  # a vision model's, which knows images
        template = read_json(processors).get("chat_template", template)
    return TokenizerSpec(
        serialized=tokenizer.backend_tokenizer.to_str(),
        size=max(tokenizer.get_vocab().values()) + 1,
        split_special_tokens=bool(tokenizer.split_special_tokens),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        tool_template=template.get("tool_use") if isinstance(template, dict) else None,
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    )


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    """Only what the file states. transformers' own fallbacks, such as top_k 50, are not the model's."""
    defaults = {name: generation.get(name) for name in _SAMPLING_DEFAULTS}
    defaults["max_tokens"] = generation.get("max_new_tokens")
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return {name: value for name, value in defaults.items() if value is not None}
