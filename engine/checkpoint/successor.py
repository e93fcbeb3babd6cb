"""Finds a checkpoint whose weights are to replace a running model's, and checks that it is the same model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from continuo.configs.engine_settings import EngineSettings
from continuo.configs.errors import BadInputError
from continuo.configs.files import read_json
from continuo.configs.model import ModelConfig
from continuo.engine.checkpoint.description import describe
from continuo.engine.checkpoint.locate import locate_description, locate_weights

_HARMLESS = ("dtype", "transformers_version", "use_cache", "_name_or_path", "_token_id", "dropout", "pdrop")
_DEFAULTS = (None, False, "default")
_NOT_COMPARED = ("stored_dtype", "pooling", "vision")  # the last two also come from files that a trainer may not save


def locate_successor(model: str, config: dict[str, Any], model_config: ModelConfig, settings: EngineSettings) -> Path:
    """Returns the folder of the new weights. `config` and `model_config` are the running model's."""
    folder = locate_description(model, None, with_code=False)
    # transformers is slow to import, so it is asked only if the two files disagree.
    if _may_differ(config, read_json(folder / "config.json"), model_config.head_dim):
        new_config = describe(folder, replace(settings, skip_tokenizer_init=True)).model_config
        for name, new in asdict(new_config).items():
            old = getattr(model_config, name)
            if name not in _NOT_COMPARED and new != old:
                difference = f"is {new}, not {old}" if isinstance(new, int | float | str) else "differs"
                raise BadInputError(f"{model} is another model: its {name} {difference}; nothing was changed")
    return locate_weights(model, folder)


def _may_differ(old_config: dict[str, Any], new_config: dict[str, Any], head_dim: int) -> bool:
    """Tells whether two config.json files disagree on a key that may matter."""
    old_values = {"head_dim": head_dim} | dict(_leaves(old_config))
    new_values = {"head_dim": old_values["head_dim"]} | dict(_leaves(new_config))
    for name in old_values | new_values:
        old = old_values.get(name)
        new = new_values.get(name)
        # One version of transformers writes out defaults that another omits.
        is_omitted_default = None in (old, new) and old in _DEFAULTS and new in _DEFAULTS
        if old != new and not is_omitted_default and not name.endswith(_HARMLESS):
            return True
    return False


def _leaves(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a config's values, flattened.

    Versions of transformers nest RoPE's fields differently, so only text_config and vision_config prefix a name.
    """
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{name}." if name in ("text_config", "vision_config") else prefix)
        else:
            yield prefix + name, value
