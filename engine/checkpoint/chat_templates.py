"""Chooses among the files that can hold a chat template, in transformers' order."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.files import read_json

Templates = dict[str, str]  # by name


def choose_templates(folder: Path, from_tokenizer: Any, sees: bool | None = None) -> Templates:
    """A vision model's are its processor's, and any other's are its tokenizer's. Each stands in for the other."""
    if sees is None:
        sees = "vision_config" in _json_or_nothing(folder / "config.json")
    if sees:
        return _of_processor(folder) or _by_name(from_tokenizer)
    return _by_name(from_tokenizer) or _of_processor(folder)


def of_tokenizer(folder: Path, config: Mapping[str, Any]) -> Templates:
    """Gives what a tokenizer would have, for a folder with no vocabulary to load one from."""
    return _of_jinja_files(folder) or _by_name(config.get("chat_template"))


def _of_processor(folder: Path) -> Templates:
    for name in ("processor_config.json", "chat_template.json"):
        if templates := _by_name(_json_or_nothing(folder / name).get("chat_template")):
            return templates
    return _of_jinja_files(folder)


def _of_jinja_files(folder: Path) -> Templates:
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        paths["default"] = default
    return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}


def _by_name(stored: Any) -> Templates:
    match stored:
        case None | "":
            return {}
        case str():
            return {"default": stored}
        case list() if all(isinstance(entry, dict) and "name" in entry for entry in stored):
            return _by_name({entry["name"]: entry.get("template") for entry in stored})
        case dict() if all(isinstance(template, str) for template in stored.values()):
            return stored
    raise BadInputError("chat_template must be a template's text, or a list of names with their templates")


def _json_or_nothing(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
