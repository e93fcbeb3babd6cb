"""Checks a transformers config against a family's table of keys."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from continuo.configs.fates import Fates, first_refusal, no_effect, refused
from continuo.engine.models.families.base import NoFastPathError

_UNREAD = no_effect("transformers' class for this model does not have it")
_NEW = refused("it is newer than the fast path")


class HonouredKeys:
    """A view of a config that hides all but its honoured keys, so a key that transformers ignores is ignored here."""

    def __init__(self, config: Any, fates: Fates) -> None:
        check_config(config, fates)
        self._config = config
        self._names = {name for name, fate in fates.items() if fate.kind == "honoured"}

    def __getattr__(self, name: str) -> Any:
        if name not in self._names:
            raise AttributeError(f"{name} is not an honoured key")
        return getattr(self._config, name)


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


def check_parameters(parameters: Mapping[str, Any], fates: Fates) -> None:
    """Raises `NoFastPathError` for any key of a mapping inside a config that is refused or unknown."""
    if refusal := first_refusal(parameters, fates, _NEW):
        raise NoFastPathError(refusal.message)
