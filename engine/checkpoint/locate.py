"""Turns a Hub name or a path into a local folder, and the names of the files there that are used."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from continuo.configs.errors import BadInputError
from continuo.configs.server_paths import hide_from_clients
from continuo.engine.checkpoint import hub
from continuo.engine.checkpoint.listing import FolderListing, Found, Selection
from continuo.engine.checkpoint.selection import model_selection, weight_names


def locate(
    model: str, revision: str | None, selection: Selection, vet: Callable[[Path], object] = lambda folder: None
) -> Found:
    """`vet` may refuse a model by its description, before its weights are downloaded or are found missing."""
    if not (folder := as_folder(model)):
        return hub.snapshot(model, revision, selection, vet)
    listing = FolderListing(folder)
    description = selection.description(listing)
    try:
        return Found(folder, description + selection.weights(listing), listing)
    except ValueError:
        vet(folder)
        raise


def locate_description(model: str, revision: str | None, with_code: bool) -> Path:
    """The folder with the config and the tokenizer. Weights come later: the model may yet be refused."""
    return locate(model, revision, model_selection(with_code=with_code, with_weights=False)).folder


def locate_weights(model: str, described_in: Path) -> Path:
    # A snapshot's folder is named after its commit, so the weights match the config even if the branch has moved.
    return locate(model, described_in.name, model_selection(with_tokenizer=False)).folder


def weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in weight_names(FolderListing(folder)) if not name.endswith(".index.json")]


def as_folder(model: str) -> Path | None:
    """None for a Hub name."""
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
