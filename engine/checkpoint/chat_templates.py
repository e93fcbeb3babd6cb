"""Chooses among the files that can hold a chat template, in transformers' order."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.listing import read_optional_json

Templates = dict[str, str]  # by name


def choose_templates(folder: Path, from_tokenizer: Any, takes_images: bool | None = None) -> Templates:
    """Returns the processor's templates for a vision model, and else the tokenizer's. Each is the other's fallback."""
    if takes_images is None:
        takes_images = "vision_config" in read_optional_json(folder / "config.json")
    if takes_images:
        return _processor_templates(folder) or _by_name(from_tokenizer)
    return _by_name(from_tokenizer) or _processor_templates(folder)


def tokenizer_templates(folder: Path, config: Mapping[str, Any]) -> Templates:
    """Returns the templates that a tokenizer would have, for a folder with no vocabulary to load one from."""
    return _jinja_templates(folder) or _by_name(config.get("chat_template"))


def _processor_templates(folder: Path) -> Templates:
    for name in ("processor_config.json", "chat_template.json"):
        if templates := _by_name(read_optional_json(folder / name).get("chat_template")):
            return templates
    return _jinja_templates(folder)


def _jinja_templates(folder: Path) -> Templates:
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    default = folder / "chat_template.jinja"
    if default.is_file():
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
