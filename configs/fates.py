"""The three fates of a key in a checkpoint or a field in a request: honoured, of no effect, or refused by name."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from continuo.configs.errors import BadInputError


class Fate(NamedTuple):
    kind: Literal["honoured", "no effect", "refused"]
    reason: str = ""
    unless: tuple[Any, ...] = ()  # the values of a refused key that ask for nothing. Null always does


Fates = Mapping[str, Fate]

HONOURED = Fate("honoured")


def no_effect(reason: str) -> Fate:
    """Returns the fate of a key that is accepted and ignored. `reason` says why no value can change an answer."""
    return Fate("no effect", reason)


def refused(reason: str = "", unless: tuple[Any, ...] = ()) -> Fate:
    """Returns the fate of a key that is refused. The user sees `reason`, so it says what to do instead."""
    return Fate("refused", reason, unless)


class Refusal(NamedTuple):
    name: str
    message: str


def first_refusal(values: Mapping[str, Any], fates: Fates, unlisted: Fate) -> Refusal | None:
    """Finds a key whose value cannot be honoured. A key that `fates` lacks has the fate `unlisted`."""
    for name, value in values.items():
        fate = fates.get(name, unlisted)
        if fate.kind == "refused" and value is not None and value not in fate.unless:
            reason = f": {fate.reason}" if fate.reason else ""
            return Refusal(name, f"{name} is not supported{reason}")
    return None


def check_keys(values: Mapping[str, Any], fates: Fates, file_name: str, unlisted: Fate) -> None:
    """Raises a `ValueError` that names the file and the key, if a checkpoint's file has one that is refused."""
    if refusal := first_refusal(values, fates, unlisted):
        raise BadInputError(f"in {file_name}, {refusal.message}")
