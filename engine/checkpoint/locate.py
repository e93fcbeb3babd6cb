"""Turns a Hub name or a path into a local folder, and the names of the files there that are used."""

import os
import re
from pathlib import Path

from continuo.configs.errors import BadInputError
from continuo.configs.server_paths import hide_from_clients
from continuo.engine.checkpoint import hub
from continuo.engine.checkpoint.listing import Check, FolderListing, Found, Selection
from continuo.engine.checkpoint.selection import model_selection, weight_names


def accept_any(model: object) -> None:
    """Accepts any model. This is the default `Check`."""


def locate(
    model: str, revision: str | None, selection: Selection, check: Check = accept_any, cache_dir: str | None = None
) -> Found:
    """Finds a model's selected files, and downloads them if `model` is a Hub name.

    `check` may refuse the model by its small files, before its weights are downloaded or are found to be missing.
    """
    folder = as_folder(model)
    if not folder:
        return hub.snapshot(model, revision, selection, check, cache_dir)
    listing = FolderListing(folder)
    description = selection.description(listing)
    try:
        return Found(folder, description + selection.weights(listing), listing)
    except ValueError:
        check(Found(folder, description, listing))
        raise


def locate_description(model: str, revision: str | None, with_code: bool, cache_dir: str | None = None) -> Path:
    """Returns a folder with the config and the tokenizer. It downloads no weights: the model may yet be refused."""
    return locate(model, revision, model_selection(with_code=with_code, with_weights=False), cache_dir=cache_dir).folder


def locate_weights(model: str, described_in: Path, cache_dir: str | None = None) -> Path:
    """Returns a folder with the weights that belong to the config in `described_in`."""
    # A snapshot's folder is named after its commit, so the weights match the config even if the branch has moved.
    return locate(model, described_in.name, model_selection(with_tokenizer=False), cache_dir=cache_dir).folder


def weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in weight_names(FolderListing(folder)) if not name.endswith(".index.json")]


def as_folder(model: str) -> Path | None:
    """Returns the folder that `model` names, or None if it is a Hub name."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - pathlib's raises on an unknown user
    if not os.path.lexists(path) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        return None
    hide_from_clients(model)
    if os.path.isdir(path):  # noqa: PTH112 - pathlib's raises on a name that is too long
        folder = path.resolve()
        hide_from_clients(str(folder))
        return folder
    if os.path.lexists(path):
        raise BadInputError(f"{model} is a file; name the folder that holds config.json and the safetensors weights")
    raise BadInputError(f"there is no folder {model}, and that is not a Hugging Face Hub name")
