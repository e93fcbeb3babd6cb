"""Reads the text files that users write, however their editor saved them."""

import json
import os
from pathlib import Path
from typing import Any

from continuo.configs.errors import BadInputError


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    return decode_text(data, str(path))


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise BadInputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, kind):
        raise BadInputError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}")
    return values


def decode_text(data: bytes, source: str) -> str:
    """Returns UTF-8, UTF-16 or UTF-32 text, with line feeds for its line endings."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{source}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise BadInputError(f"{source} holds NUL characters; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_template(text_or_path: str) -> bool:
    """Tells a Jinja template from the path of a file that holds one."""
    return "{{" in text_or_path or "{%" in text_or_path
