"""Gives each flag of vLLM and SGLang that is not a setting its fate: translated, of no effect, or refused.

The tables name flags in a notation that also tells the command line how to read them:

    name        a switch
    name=       takes one value
    name+=      takes one value or more
    name=a|b    is refused, unless it has one of these values, which ask for nothing
"""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from continuo.configs.fates import HONOURED, Fate, no_effect, refused
from continuo.configs.limits import MAX_LOGPROBS
from continuo.configs.peers.no_effect import NO_EFFECT
from continuo.configs.peers.refused import REFUSED
from continuo.configs.peers.translated import TRANSLATED

logger = logging.getLogger(__name__)

_NOTHING = ("", "false", "[]", "{}")


class PeerFlag(NamedTuple):
    name: str
    takes: Literal["nothing", "one", "several"]
    fate: Fate


def _read_table(words: str, fate: Fate) -> Iterator[PeerFlag]:
    for word in words.split():
        name, equals, values = word.partition("=")
        its_fate = fate._replace(unless=tuple(values.split("|"))) if values else fate
        if name.endswith("+"):
            yield PeerFlag(name.removesuffix("+"), "several", its_fate)
        else:
            yield PeerFlag(name, "one" if equals else "nothing", its_fate)


_TABLES = [
    (TRANSLATED, HONOURED),
    *((words, no_effect(reason)) for reason, words in NO_EFFECT.items()),
    *((words, refused(reason)) for reason, words in REFUSED.items()),
]
PEER_FLAGS = {flag.name: flag for words, fate in _TABLES for flag in _read_table(words, fate)}


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_peer_flag(flag: PeerFlag, value: Any) -> None:
    """Raises a `ValueError` if the flag is refused with this value. The value is not shown, as it may be a secret."""
    fate = flag.fate
    if fate.kind == "refused" and _as_text(value) not in (*_NOTHING, *fate.unless):
        allowed = f", except as {' or '.join(fate.unless)}" if fate.unless else ""
        raise ValueError(f"{as_flag(flag.name)} is not supported{allowed}: {fate.reason}")
    if flag.name == "max_logprobs" and _as_text(value) in map(str, range(MAX_LOGPROBS)):  # it would restrict access
        raise ValueError(f"--max-logprobs is not supported below {MAX_LOGPROBS}: {fate.reason}")


def log_ignored(names: Iterable[str]) -> None:
    """Writes one line for each flag that was accepted and has no effect."""
    for name in names:
        fate = PEER_FLAGS[name].fate
        reason = fate.reason if fate.kind == "no effect" else "its value asks for nothing that Continuo does not do"
        logger.info("%s has no effect: %s", as_flag(name), reason)


def _as_text(value: Any) -> str:
    """Returns one spelling of a value, whether it came from a flag, a file or Python."""
    if isinstance(value, list | tuple) and len(value) == 1:
        return _as_text(value[0])
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            parsed = json.loads(value)
            return "null" if parsed is None else _as_text(parsed)
    if isinstance(value, float):
        return f"{value:g}"
    return "[]" if value == () else str(value).lower()
