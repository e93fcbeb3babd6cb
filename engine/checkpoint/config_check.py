"""Checks a transformers config against a family's table of keys."""

import dataclasses
from typing import Any

from continuo.configs.fates import Fates, first_refusal, no_effect, refused
from continuo.configs.layers import Rope
from continuo.engine.checkpoint.rope import read_rope
from continuo.engine.models.families.base import Family, NoFastPathError

_UNREAD = no_effect("transformers' class for this model does not have it")
_NEW = refused("it is newer than the fast path")


class HonouredKeys:
    """A view of a config that hides all but its honoured keys, so a key that transformers ignores is ignored here."""

    def __init__(self, config: Any, fates: Fates, is_causal: bool) -> None:
        check_config(config, fates)
        self.is_causal = is_causal
        self._config = config
        self._names = {name for name, fate in fates.items() if fate.kind == "honoured"}

    def __getattr__(self, name: str) -> Any:
        if name not in self._names:
            raise AttributeError(f"{name} is not an honoured key")
        return getattr(self._config, name)


class FamilyConfig(HonouredKeys):
    """What a family's functions read: the honoured keys, and the values that only transformers can work out."""

    def __init__(self, config: Any, family: Family, is_causal: bool) -> None:
        super().__init__(config, family.keys, is_causal)
        self._family = family
        self._ropes: dict[tuple[int, str], Rope] = {}

    def rope(self, head_dim: int, layer_type: str) -> Rope:
        if (head_dim, layer_type) not in self._ropes:
            self._ropes[head_dim, layer_type] = read_rope(self._config, self._family, head_dim, layer_type)
        return self._ropes[head_dim, layer_type]

    def as_saved(self, name: str) -> Any:
        """Returns a key's value as a file has it, where transformers converts it as it loads."""
        return self._config.to_dict()[name]

    def of_layer(self, index: int, names: tuple[str, ...]) -> list[Any]:
        """Returns one layer's values of the keys that may differ by layer. No other key may."""
        overrides = self._config.to_dict().get("per_layer_config") or {}
        if others := {name for layer in overrides.values() for name in layer} - set(names):
            raise NoFastPathError(f"{min(others)} in per_layer_config is not supported")
        return [getattr(self._config.per_layer_config[index], name) for name in names]


def check_config(config: Any, fates: Fates) -> None:
    """Raises `NoFastPathError` for a refused key, or for one that only a newer transformers declares.

    Such a key's default is harmless: transformers gives it to every older checkpoint.
    """
    new_defaults = {field.name: field.default for field in dataclasses.fields(config) if field.name not in fates}
    for name, default in new_defaults.items():
        if getattr(config, name) != default:
            raise NoFastPathError(f"{name} is not supported: {_NEW.reason}")
    if refusal := first_refusal(config.to_dict(), fates, _UNREAD):
        raise NoFastPathError(refusal.message)
