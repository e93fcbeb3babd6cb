"""Reads the text files that users write, however their editor saved them."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from continuo.configs.limits import MAX_JSON_DEPTH

CONFIG_FORMAT_VERSION = 1

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
# Without a mark, UTF-16 shows by the zero bytes of its first two characters.
_UNMARKED: dict[tuple[bool, ...], str] = {(False, True) * 2: "utf-16-le", (True, False) * 2: "utf-16-be"}


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return decode_text(data, str(path))


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, kind):
        raise ValueError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}")
    return values


def encoding_of(first_bytes: bytes) -> str:
    zeros = tuple(byte == 0 for byte in first_bytes[:4])
    marked = (name for marks, name in _ENCODINGS if first_bytes.startswith(marks))
    return next(marked, _UNMARKED.get(zeros, "utf-8-sig"))


def decode_text(data: bytes, source: str) -> str:
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{source}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{source} holds NUL characters; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_config_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    import yaml  # here, so that a start without a config file does not pay for it

    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must hold one `name: value` line for each setting")
    values: dict[str, Any] = {}
    for key, node in root.value if root else ():
        where = f"{path}, line {key.start_mark.line + 1}"
        if (name := str(key.value)) in values:
            raise ValueError(f"{where}: {name} is given twice")
        # YAML would read a revision of 0123 as 83 and a name of 1.10 as 1.1. Settings know their own types.
        if node.tag.rpartition(":")[2] in ("int", "float", "timestamp"):
            values[name] = node.value
            continue
        try:
            values[name] = (
                _nested(node) if name == "models" else yaml.constructor.SafeConstructor().construct_document(node)
            )
        except (yaml.YAMLError, ValueError) as error:
            raise ValueError(f"{where} is not valid YAML: {error}") from None
    if (version := values.pop("version", CONFIG_FORMAT_VERSION)) not in (CONFIG_FORMAT_VERSION, "1"):
        raise ValueError(f"{path} has format version {version}, and this Continuo reads {CONFIG_FORMAT_VERSION}")
    return values


def _nested(node: Any, depth: int = 0) -> Any:
    """As strict as the top level: no name twice, and a number that YAML would respell stays text."""
    import yaml

    if depth > MAX_JSON_DEPTH:
        raise ValueError("it is nested too deeply, or contains itself")
    if isinstance(node, yaml.SequenceNode):
        return [_nested(own, depth + 1) for own in node.value]
    if isinstance(node, yaml.MappingNode):
        merged, values = dict[str, Any](), dict[str, Any]()
        for key, own in node.value:
            value = _nested(own, depth + 1)
            if key.tag.endswith(":merge") and isinstance(value, dict):
                merged |= value
            elif (name := str(key.value)) in values:
                raise ValueError(f"{name} is given twice, on line {key.start_mark.line + 1}")
            else:
                values[name] = value
        return merged | values
    value = yaml.constructor.SafeConstructor().construct_document(node)
    return (
        value
        if isinstance(value, bool | None) or (type(value) in (int, float) and str(value) == node.value)
        else node.value
    )
