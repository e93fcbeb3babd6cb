"""Keeps API keys out of usage errors, even if a key's flag is misspelled or out of place."""

import re
from collections.abc import Sequence

_KEY_FLAG = re.compile(r"-*api[-_]?keys?(?:$|[=: ])|--key(?:$|=)", re.IGNORECASE)


def hide_api_keys(message: str, argv: Sequence[str]) -> str:
    """Returns the message without any word of `argv` that may be a key."""
    for key in _possible_keys(argv):
        message = re.sub(rf"(?<![^\s='\"]){re.escape(key)}(?![^\s'\"])", "(not shown)", message)
    return message


def _possible_keys(argv: Sequence[str]) -> list[str]:
    keys = []
    follows_key_flag = False
    for word in argv:
        if flag := _KEY_FLAG.match(word):
            follows_key_flag = True
            keys.append(word[flag.end() :])
        elif word.startswith("--"):
            follows_key_flag = False
        elif follows_key_flag:
            keys.append(word)
    return [key for key in keys if key]
