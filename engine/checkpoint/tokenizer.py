"""Reads a checkpoint's tokenizer and chat templates, through transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from continuo.configs.errors import BadInputError
from continuo.configs.fates import HONOURED, check_keys
from continuo.configs.tokenizer import TokenizerSpec
from continuo.engine.checkpoint.chat_templates import choose_templates
from continuo.engine.checkpoint.listing import read_optional_json
from continuo.engine.checkpoint.sentencepiece_model import as_sentencepiece, lacks_first_space
from continuo.engine.checkpoint.tokenizer_keys import CONFIG_KEYS, FROM_GGUF, MODEL_KEYS

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.[0-9]*.json", "tekken.json", "vocab.*", "*.model", "*.tiktoken")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *TEMPLATE_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "processor_config.json",
)
_SAMPLE = "Hello , it 's 12345 caf\u00e9s .\n\n\u65e5\u672c"


def has_vocabulary(folder: Path) -> bool:
    return any(next(folder.glob(name), None) for name in VOCABULARY_FILES)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    if not has_vocabulary(folder):  # transformers would make up an empty one
        raise BadInputError(
            f"{folder} has no tokenizer: expected tokenizer.json, tokenizer.model or vocab.json. "
            "With --skip-tokenizer-init it takes token ids alone."
        )
    config = folder / "tokenizer_config.json"
    values = read_optional_json(config)
    check_keys(values, CONFIG_KEYS, config.name, unlisted=HONOURED)
    try:
        if values.get(FROM_GGUF):  # the model's own class would replace parts of it
            return TokenizersBackend.from_pretrained(folder)
        # If mistral-common is installed, transformers would otherwise hand a tekken.json to that library.
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, mistral_format=False)
    except Exception as error:
        raise BadInputError(f"transformers cannot load the tokenizer in {folder}: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise BadInputError(f"{type(tokenizer).__name__} is not supported: it is not built on the tokenizers library")
    return as_sentencepiece(tokenizer, folder)


def tokenizer_spec(tokenizer: Any, folder: Path) -> TokenizerSpec:
    """Describes transformers' tokenizer for the engine.

    The engine runs only the inner `tokenizers` object, so the spec also records what transformers does around that.
    """
    serialized = tokenizer.backend_tokenizer.to_str()
    check_keys(json.loads(serialized)["model"], MODEL_KEYS, "tokenizer.json", unlisted=HONOURED)
    ids = _sample_ids(tokenizer)
    templates = choose_templates(folder, tokenizer.chat_template)
    spec = TokenizerSpec(
        serialized=serialized,
        size=max(tokenizer.get_vocab().values()) + 1,
        split_special_tokens=bool(tokenizer.split_special_tokens),
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        doubles_first_space=lacks_first_space(tokenizer, folder),
        cleans_spaces=tokenizer.decode(ids) != tokenizer.decode(ids, clean_up_tokenization_spaces=False),
        fill_token=getattr(tokenizer, "fill_token", None) if hasattr(tokenizer, "set_infilling_processor") else None,
    )
    spec = with_chat_options(spec, read_optional_json(folder / "tokenizer_config.json") | tokenizer.init_kwargs)
    if _has_other_chat_code(tokenizer):
        return replace(spec, why_no_template=f"{type(tokenizer).__name__} has its own apply_chat_template")
    return with_templates(spec, templates)


def with_chat_options(spec: TokenizerSpec, config: Mapping[str, Any]) -> TokenizerSpec:
    """Adds the options for control tokens and replies from tokenizer_config.json."""
    if isinstance(config.get("response_template"), dict):
        spec = replace(spec, response_template=config["response_template"])
    listed = config.get("chat_control_tokens")
    if listed is not None:
        spec = replace(spec, chat_control_tokens=tuple(map(str, listed)))
    return replace(spec, escapes_every_role=bool(config.get("sanitize_control_tokens", spec.escapes_every_role)))


def with_templates(spec: TokenizerSpec, templates: Mapping[str, str]) -> TokenizerSpec:
    """Adds the templates `default` and `tool_use`. transformers uses any other only if it is asked for by name."""
    if not templates:
        return spec
    spec = replace(spec, chat_template=templates.get("default"), tool_template=templates.get("tool_use"))
    if spec.chat_template is None:
        return replace(spec, why_no_template=f"none of the chat templates ({', '.join(templates)}) is the default")
    return spec


def _sample_ids(tokenizer: Any) -> list[int]:
    """Tokenises a sample text, and refuses a class whose Python code changes the ids."""
    name = type(tokenizer).__name__
    try:
        ids: list[int] = tokenizer(_SAMPLE)["input_ids"]
    except Exception as error:  # such as a class that wants words with their boxes
        raise BadInputError(f"{name} is not supported: it cannot tokenise a plain text: {error}") from error
    if ids != tokenizer.backend_tokenizer.encode(_SAMPLE).ids:
        raise BadInputError(f"{name} is not supported: its Python code changes the ids that its vocabulary gives")
    return ids


def _has_other_chat_code(tokenizer: Any) -> bool:
    """Tells whether a checkpoint's own class makes a different prompt than its template does."""
    from transformers import PreTrainedTokenizerBase

    standard = PreTrainedTokenizerBase.apply_chat_template
    if type(tokenizer).apply_chat_template is standard:
        return False
    messages = [{"role": "user", "content": _SAMPLE}]
    options: dict[str, Any] = {"tokenize": False, "add_generation_prompt": True}
    try:
        return bool(tokenizer.apply_chat_template(messages, **options) != standard(tokenizer, messages, **options))
    except Exception:  # foreign code can fail in any way
        return True
