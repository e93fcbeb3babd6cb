"""Splits a format's patterns into atoms: placeholders, markers, words and single characters."""

import functools
import itertools
import re
from collections.abc import Mapping

NAME = "{name}"
ID = "{id}"
KEY = "{key}"
ANY = "{any}"  # whatever else a header has, up to the next atom
PLACEHOLDERS = (NAME, ID, KEY)
SPACE = " \t\r\n"

_MARKER = re.compile(r"<[^<>\s{}]+>|\[/?[A-Z][A-Z_ ]{2,}\]|◁/?\w+▷")
_PLACEHOLDER = re.compile(r"\{(?:name|id|key|any)\}")
_ATOM = re.compile(rf"{_PLACEHOLDER.pattern}|{_MARKER.pattern}|\w+|.", re.DOTALL)


def atoms(pattern: str) -> list[str]:
    return _ATOM.findall(pattern)


@functools.lru_cache(1024)
def visible_atoms(pattern: str) -> tuple[str, ...]:
    """Returns the atoms that a parser matches. It takes any white space between them."""
    return tuple(atom for atom in atoms(pattern) if atom not in SPACE)


def has_marker(pattern: str) -> bool:
    return _MARKER.search(pattern) is not None


def begins_with_marker(pattern: str) -> bool:
    return _MARKER.match(pattern.lstrip(SPACE)) is not None


def split_after_marker(pattern: str) -> tuple[str, str]:
    """Splits a pattern after its first marker. With none, the second part is empty."""
    found = _MARKER.search(pattern)
    end = found.end() if found else len(pattern)
    return pattern[:end], pattern[end:]


def split_before_marker(pattern: str) -> tuple[str, str]:
    """Splits a pattern before its first marker. With none, the second part is empty."""
    found = _MARKER.search(pattern)
    start = found.start() if found else len(pattern)
    return pattern[:start], pattern[start:]


@functools.lru_cache(1024)
def trigger(pattern: str) -> str:
    """Returns the exact text at which a parser tries a pattern: up to its first marker's end, or its first gap."""
    fixed = _PLACEHOLDER.split(pattern.lstrip(SPACE), maxsplit=1)[0]
    first, _ = split_after_marker(fixed)
    return first if begins_with_marker(first) else re.split(r"\s", first, maxsplit=1)[0]


def is_distinctive(pattern: str) -> bool:
    """Returns whether a pattern begins with markup, and so can be told from prose wherever it stands."""
    start = trigger(pattern)
    return "<" in start or has_marker(start)


def fill(pattern: str, values: Mapping[str, str]) -> str:
    """Replaces the placeholders that `values` has."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[0], found[0]), pattern)


def common_prefix(*texts: str) -> str:
    """Returns the longest run of atoms that all the texts begin with."""
    return "".join(_shared([atoms(text) for text in texts]))


def common_suffix(*texts: str) -> str:
    """Returns the longest run of atoms that all the texts end with."""
    return "".join(reversed(_shared([atoms(text)[::-1] for text in texts])))


def _shared(sequences: list[list[str]]) -> list[str]:
    columns = zip(*sequences, strict=False)
    return [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
