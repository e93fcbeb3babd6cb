"""A config file that lists several models, by category."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from continuo.configs.access import PROTECTIONS
from continuo.configs.config_file import open_config
from continuo.configs.numbers import refuse_grouped_digits
from continuo.configs.settings import EngineSettings, checked_settings, load_settings

_Workers = Annotated[int, msgspec.Meta(ge=1, le=256)]


class StageEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    workers: _Workers | None = None
    parameters: dict[str, Any] = {}  # over the model's


class ModelEntry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    category: str
    plugin: str | None = None
    plugin_class: str | None = None
    parameters: dict[str, Any] = {}
    default: bool = False
    lazy: bool = False
    workers: _Workers = 1
    stages: dict[str, StageEntry] = {}
    load_timeout: Annotated[float, msgspec.Meta(gt=0)] = 3600.0  # for a plugin's first load, with any download
    step_timeout: Annotated[float, msgspec.Meta(gt=0)] = 600.0  # seconds between two of a call's replies


class Hosting(NamedTuple):
    settings: EngineSettings  # the server's, with the first model's name for a model
    shared: dict[str, Any]  # the settings that were given, from which each engine's begin
    entries: list[ModelEntry]


def load_hosting(flags: Mapping[str, Any]) -> Hosting | None:
    """None unless the flags name a config file that has `models`."""
    given = dict(flags)
    config = open_config(given.pop("config", None))
    if config is None or "models" not in config.values:
        return None
    stored = dict(config.values)
    try:
        entries = _entries(stored.pop("models"))
        shared = checked_settings(stored)
    except ValueError as error:
        raise ValueError(f"{config.path}: {error}") from None
    shared |= checked_settings(given)
    for name in {"model", "served_model_name"} & shared.keys():
        raise ValueError(f"{config.path} lists its models, so {name} belongs in one of those")
    return Hosting(load_settings(shared | {"model": entries[0].name}), shared, entries)


def _entries(models: Any) -> list[ModelEntry]:
    """Each category's default comes first among its own."""
    if not isinstance(models, dict) or not models or not all(isinstance(own, list) and own for own in models.values()):
        raise ValueError("models must map each category, such as llm, to a list of models")
    entries: list[ModelEntry] = []
    for category, listed in models.items():
        own = [_entry(category, number, given) for number, given in enumerate(listed, start=1)]
        if sum(entry.default for entry in own) > 1:
            raise ValueError(f"{category} has more than one default")
        entries += sorted(own, key=lambda entry: not entry.default)
    names = [entry.name for entry in entries]
    for name in (name for name in names if names.count(name) > 1):
        raise ValueError(f"two models have the name {name!r}")
    return entries


def _entry(category: str, number: int, given: Any) -> ModelEntry:
    where = f"model {number} of {category}"
    if not isinstance(given, dict):
        raise ValueError(f"{where} must have a name, and a plugin or a plugin_class")
    fields = {name.replace("-", "_"): own for name, own in given.items() if own is not None}
    fields |= {"category": category} | (
        {"name": str(fields["name"])} if type(fields.get("name")) in (int, float) else {}
    )
    try:
        for name in ("workers", "load_timeout", "step_timeout"):
            refuse_grouped_digits(name, fields.get(name), ModelEntry.__annotations__[name])
        entry = msgspec.convert(fields, ModelEntry, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{where}: {error}") from None
    if entry.plugin and entry.plugin_class:
        raise ValueError(f"{entry.name} has both a plugin and a plugin_class; give one of them")
    if entry.category in ("llm", "embedding") and not entry.plugin_class and entry.plugin in (None, "continuo"):
        _check_engine_parameters(entry)
    return entry


def _check_engine_parameters(entry: ModelEntry) -> None:
    for name in entry.parameters:
        if name.replace("-", "_") in PROTECTIONS:  # an engine would ignore it, and leave the server open
            raise ValueError(f"{name} is the server's setting, not {entry.name}'s; move it to the top of the file")
