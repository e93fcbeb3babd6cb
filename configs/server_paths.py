"""Removes the server's file paths from messages for its clients. The log and Python callers keep them."""

import os
import re

_HIDDEN = "<path>"
_CHAR = r"""[^\s'"`,;:()<>\[\]{}]"""  # a character of a path that is not in quotes
_TAIL = rf"(?:{_CHAR}|[,;:]{_CHAR})*(?: (?:[A-Z]\w* )*[\w.-]+/{_CHAR}*)*"  # a folder's name may have spaces
_START = r"(?<![\w/.:#~<>*\\)\]}-])"
_ROOT = r"(?:(?:file|ipc|unix)://)?(?:~[\w-]*|\.\.?)?/[\w.@+$%-]"
_PATH = re.compile(rf"""(?<=')(?:{_ROOT})[^'\n]*(?=')|(?<=")(?:{_ROOT})[^"\n]*(?=")|{_START}{_ROOT}{_TAIL}""")
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)*")
_LONGEST_MESSAGE = 16_384  # a refusal may quote its request, and this runs on the event loop

_registered_paths: set[str] = set()


def hide_from_clients(path: str) -> None:
    """Registers a path that `without_paths` might not recognise, such as a relative one."""
    path = path.rstrip("/")
    # Keep only what the pattern misses, or the set would grow with every checkpoint that a trainer names.
    if "/" in path and path not in paths_in(path):
        _registered_paths.add(path)


def without_paths(message: str) -> str:
    """Returns the message with `<path>` for each path, and without any traceback."""
    return _split(message)[0]


def paths_in(message: str) -> list[str]:
    """Returns the paths that `without_paths` would hide."""
    return _split(message)[1]


def _split(message: str) -> tuple[str, list[str]]:
    """Returns the message with its paths hidden, and those paths."""
    paths: list[str] = []

    def hide(found: re.Match[str]) -> str:
        path = found[0].rstrip(".")
        if found.re is _PATH and not _is_path(path):
            return found[0]
        paths.append(path)
        return _HIDDEN + found[0][len(path) :]

    message = _TRACEBACK.sub("", message)[:_LONGEST_MESSAGE]
    for path in sorted(_registered_paths.copy(), key=len, reverse=True):
        if path in message:
            message = re.sub(rf"{_START}{re.escape(path)}(?:/{_TAIL})?(?![\w-])", hide, message)
    return _PATH.sub(hide, message), paths


def _is_path(text: str) -> bool:
    """Returns whether a match is a file path, and not a route or one word between slashes, as in a grammar."""
    if not text.startswith("/"):
        return True
    first, _, rest = text[1:].partition("/")
    return first != "v1" and bool(rest or os.path.lexists(f"/{first}"))
