"""Makes the checkpoint that --hf-overrides, --tokenizer and --generation-config describe, from pinned files.

Every loader then reads one ordinary folder, and the description's cache and a batch's digests follow by themselves.
"""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from continuo.configs.files import read_json
from continuo.configs.pins import PinnedFile, PinnedFolder
from continuo.engine.pinning.digests import digest_of_bytes
from continuo.engine.pinning.views import read_pinned

CONFIG = "config.json"
_ROPE_KEYS = ("rope_parameters", "rope_scaling")  # one setting, in transformers 5 and before it


def with_files(pinned: PinnedFolder, files: Iterable[PinnedFile]) -> PinnedFolder:
    """Returns the folder with these files, in place of any that have their names."""
    by_name = {file.name: file for file in (*pinned.files, *files)}
    return replace(pinned, files=tuple(by_name.values()))


def with_config_overrides(pinned: PinnedFolder, overrides: Mapping[str, Any]) -> PinnedFolder:
    stored = pinned.only(lambda file: os.fsdecode(file.name) == CONFIG)
    content = read_pinned(lambda view: overridden_config(view.add(stored), overrides))
    return with_files(pinned, [replace(stored.files[0], content=content, digest=digest_of_bytes(content))])


def overridden_config(folder: Path, overrides: Mapping[str, Any]) -> bytes:
    """Returns the contents of a folder's config.json, with the overrides applied."""
    return json.dumps(_overridden(read_json(folder / CONFIG), overrides)).encode()


def _overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    config = dict(config)
    for key, value in overrides.items():
        stored = config.get(key)
        if key.endswith("_config") and isinstance(stored, dict) and isinstance(value, dict):
            config[key] = _overridden(stored, value)
        elif _belongs_to_text_config(key, config):
            config["text_config"] = _overridden(config["text_config"], {key: value})
            if key in config:
                config[key] = value
        elif key in _ROPE_KEYS:
            _replace_rope(config, key, value)
        elif key == "rope_theta" and key in _rope_of(config):
            config |= {name: config[name] | {key: value} for name in _ROPE_KEYS if config.get(name)}
        else:
            config[key] = value
    return config


def _belongs_to_text_config(key: str, config: dict[str, Any]) -> bool:
    """Tells whether a key that was given for a whole multimodal model is read from its language model's part."""
    text_config = config.get("text_config")
    if not isinstance(text_config, dict) or key in ("architectures", "model_type"):
        return False
    return key in (*text_config, *_ROPE_KEYS, "rope_theta", "max_position_embeddings")


def _rope_of(config: dict[str, Any]) -> dict[str, Any]:
    return next((config[key] for key in _ROPE_KEYS if isinstance(config.get(key), dict)), {})


def _replace_rope(config: dict[str, Any], key: str, value: Any) -> None:
    """Replaces the scaling. transformers 5 stores keys with it that are no part of it, and those are kept."""
    stored = _rope_of(config)
    others = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
    kept = {name: stored[name] for name in others if name in stored}
    for name in _ROPE_KEYS:
        config.pop(name, None)
    config[key] = kept | (value or {"rope_type": "default"}) if isinstance(value, dict | None) else value
