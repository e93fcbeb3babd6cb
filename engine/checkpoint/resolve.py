"""Reads a checkpoint's config and tokenizer through transformers. description.py caches the result."""

from pathlib import Path
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.fates import HONOURED, check_keys
from continuo.configs.files import read_json
from continuo.configs.model import ModelDescription
from continuo.engine.checkpoint.architecture import ModelOverrides, read_model_config
from continuo.engine.checkpoint.generation import with_generation_config
from continuo.engine.checkpoint.pooling import with_pooling_tokenizer
from continuo.engine.checkpoint.rope import check_rope_type
from continuo.engine.checkpoint.tokenizer import load_tokenizer, tokenizer_spec
from continuo.engine.models.families.keys import ON_ANY_PATH


def resolve(folder: Path, trust_remote_code: bool, with_tokenizer: bool, overrides: ModelOverrides) -> ModelDescription:
    config = _load_config(folder)
    model_config = read_model_config(folder, config, overrides)
    tokenizer = load_tokenizer(folder, trust_remote_code) if with_tokenizer else None
    spec = tokenizer_spec(tokenizer, folder) if with_tokenizer else None
    model = with_pooling_tokenizer(ModelDescription(model_config=model_config, tokenizer=spec), tokenizer)
    return with_generation_config(model, folder, config, tokenizer)


def _load_config(folder: Path) -> Any:
    stored = read_json(folder / "config.json")
    check_rope_type(stored)
    from transformers import CONFIG_MAPPING

    model_type = stored.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        name = ", ".join(map(str, stored.get("architectures") or [model_type]))
        raise BadInputError(f"the architecture {name} is not supported: transformers has no model_type {model_type!r}")
    try:
        config = CONFIG_MAPPING[model_type].from_pretrained(folder)
    except Exception as error:  # its validators raise many types
        raise BadInputError(f"transformers cannot read {folder / 'config.json'}: {error}") from error
    check_keys(vars(config), ON_ANY_PATH, "config.json", unlisted=HONOURED)
    return config
