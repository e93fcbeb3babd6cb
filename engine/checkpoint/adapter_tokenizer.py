"""Reads the tokenizers and chat templates that adapters were saved with."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from continuo.configs.adapters import AdapterFiles
from continuo.configs.engine_settings import EngineSettings
from continuo.configs.errors import BadInputError
from continuo.configs.model import ModelConfig, ModelDescription
from continuo.configs.tokenizer import TokenizerSpec
from continuo.engine.checkpoint.chat_templates import choose_templates, tokenizer_templates
from continuo.engine.checkpoint.description import cached
from continuo.engine.checkpoint.listing import read_optional_json
from continuo.engine.checkpoint.tokenizer import (
    TOKENIZER_FILES,
    has_vocabulary,
    load_tokenizer,
    tokenizer_spec,
    with_chat_options,
    with_templates,
)
from continuo.managers.chat.template import compile_template
from continuo.managers.vocabulary import Vocabulary, build_tokenizer

_SAMPLE = "Hello, it's 12345 caf\u00e9s.\n\n\u65e5\u672c"


def adapter_tokenizers(
    settings: EngineSettings, model: ModelDescription, adapters: Sequence[AdapterFiles]
) -> dict[str, TokenizerSpec]:
    """Returns the adapters' tokenizers that differ from the base model's, by adapter name.

    --chat-template overrides an adapter's template.
    """
    base = model.tokenizer
    if base is None:
        return {}
    specs = {}
    for adapter in adapters:
        try:
            spec = _read_spec(Path(os.fsdecode(adapter.folder)), base, model.model_config, settings)
        except ValueError as error:
            raise BadInputError(f"the adapter {adapter.name!r} cannot be used: {error}") from None
        if model.model_config.pooling and model.model_config.pooling.reading.lowercases:
            spec = replace(spec, serialized=base.serialized)  # which has the model's do_lower_case built in
        if spec != base:
            specs[adapter.name] = spec
    return specs


def _read_spec(folder: Path, base: TokenizerSpec, model_config: ModelConfig, settings: EngineSettings) -> TokenizerSpec:
    if not any(next(folder.glob(name), None) for name in TOKENIZER_FILES):
        return base
    config = read_optional_json(folder / "tokenizer_config.json")
    if has_vocabulary(folder):
        base_digest = hashlib.sha256(msgspec.msgpack.encode(base)).hexdigest()
        flags = (settings.trust_remote_code, bool(model_config.gguf_size))
        spec = cached(folder, ("adapter", *flags, base_digest), TokenizerSpec, lambda: _load_spec(folder, base, *flags))
        if spec.serialized == base.serialized:
            spec = replace(spec, serialized=base.serialized)  # one copy, however many adapters there are
    else:
        spec = with_chat_options(replace(base, special_tokens=base.special_tokens | _named_tokens(config)), config)
    spec = replace(spec, chat_template=base.chat_template, tool_template=base.tool_template)
    if settings.chat_template:
        return spec
    takes_images = bool(model_config.vision)
    spec = with_templates(spec, choose_templates(folder, tokenizer_templates(folder, config), takes_images))
    for source in {spec.chat_template, spec.tool_template} - {base.chat_template, base.tool_template}:
        compile_template(source or "")  # so that an error names the adapter
    return spec


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the texts of bos_token, eos_token and the like in a tokenizer_config.json."""
    texts = {name: token.get("content") if isinstance(token, dict) else token for name, token in config.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _load_spec(folder: Path, base: TokenizerSpec, trust_remote_code: bool, is_gguf: bool) -> TokenizerSpec:
    spec = tokenizer_spec(load_tokenizer(folder, trust_remote_code), folder)
    if spec.serialized != base.serialized:
        _check_same_tokens(spec, base, is_gguf)
    return spec


def _check_same_tokens(spec: TokenizerSpec, base: TokenizerSpec, is_gguf: bool) -> None:
    """Refuses an adapter's vocabulary that differs from the base model's, with which replies are decoded.

    A new pad token is allowed, since it is never in a reply. GGUF's converter respells the spaces in added tokens, and
    makes more of them special, so those differences are allowed too.
    """
    tokenizer = build_tokenizer(spec)
    base_tokenizer = build_tokenizer(base)
    advice = "merge the adapter into its base model"
    for text, token_id in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        base_text = base_tokenizer.id_to_token(token_id)
        is_new_pad = base_text is None and text == spec.special_tokens.get("pad_token")
        is_respelt = is_gguf and text.replace("\u2581", " ") == base_text
        if text != base_text and not is_new_pad and not is_respelt:
            shown = "none" if base_text is None else repr(base_text)
            raise BadInputError(
                f"its tokenizer has {text!r} as token {token_id}, and the model's has {shown}; {advice}"
            )
    vocabulary = Vocabulary(tokenizer)
    base_vocabulary = Vocabulary(base_tokenizer)
    named = {*spec.special_tokens.values(), *base.special_tokens.values()}
    for token_id in sorted(vocabulary.special_ids ^ base_vocabulary.special_ids):
        text = vocabulary.name(token_id)
        if text and text not in named and not is_gguf:
            raise BadInputError(f"{text!r} is a special token in only one of its tokenizer and the model's; {advice}")
    if any(vocabulary[token_id] != base_vocabulary[token_id] for token_id in base_tokenizer.encode(_SAMPLE).ids):
        raise BadInputError(f"its tokenizer's decoder is not the model's; {advice}")
