"""Finds a checkpoint whose weights are to replace a running model's, and checks that it is the same model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from continuo.configs.errors import BadInputError
from continuo.configs.files import read_json
from continuo.configs.model import ModelConfig
from continuo.configs.settings import EngineSettings
from continuo.engine.checkpoint.description import describe
from continuo.engine.checkpoint.locate import locate_description, locate_weights

_HARMLESS = ("dtype", "transformers_version", "use_cache", "_name_or_path", "_token_id", "dropout", "pdrop")
_UNSAID = (None, False, "default")
_NOT_COMPARED = ("stored_dtype", "pooling", "vision")  # the last two also come from files that a trainer may not save


def locate_successor(model: str, config: dict[str, Any], shape: ModelConfig, settings: EngineSettings) -> Path:
    """`config` is the running model's. transformers is slow to import, so it is asked only if the two disagree."""
    folder = locate_description(model, None, with_code=False)
    ours, theirs = dict(_leaves(config)), dict(_leaves(read_json(folder / "config.json")))
    ours.setdefault("head_dim", shape.head_dim)
    theirs.setdefault("head_dim", ours["head_dim"])
    # A version of transformers writes out defaults that another leaves unsaid.
    pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs if not name.endswith(_HARMLESS)}
    if any(a != b and not (None in (a, b) and a in _UNSAID and b in _UNSAID) for a, b in pairs.values()):
        other = describe(folder, replace(settings, skip_tokenizer_init=True)).shape
        for name, value in asdict(other).items():
            if name not in _NOT_COMPARED and value != getattr(shape, name):
                values = (
                    f" is {value}, not {getattr(shape, name)}" if isinstance(value, int | float | str) else " differs"
                )
                raise BadInputError(f"{model} is another model: its {name}{values}; nothing was changed")
    return locate_weights(model, folder)


def _leaves(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Versions of transformers nest RoPE's fields differently, so only a part's own config adds to a name."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{name}." if name in ("text_config", "vision_config") else prefix)
        else:
            yield prefix + name, value
