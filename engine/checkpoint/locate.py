"""Turns a Hub name or a path into a local folder."""

import json
import os
import re
from pathlib import Path
from typing import Any

_DESCRIPTION_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*.tiktoken"]
_WEIGHT_FILES = ["*.safetensors"]
_SKIPPED = ["consolidated*", "onnx/*", "original/*", "runs/*", "checkpoint-*", "trainer_state.json"]


def locate_description(model: str, revision: str | None, with_code: bool) -> Path:
    """The folder with the config and the tokenizer. Weights come later: the model may yet be refused."""
    folder = _as_folder(model) or _download(model, revision, _DESCRIPTION_FILES + ["*.py"] * with_code)
    if not (folder / "config.json").is_file():
        is_adapter = (folder / "adapter_config.json").is_file()
        advice = "; it is a LoRA adapter, so name its base model and give it to --lora-modules" * is_adapter
        raise ValueError(f"{model} has no config.json, so it is not a transformers checkpoint{advice}")
    return folder


def locate_weights(model: str, described_in: Path) -> Path:
    # A snapshot's folder is named after its commit, so the weights match the config even if the branch has moved.
    return _as_folder(model) or _download(model, described_in.name, _WEIGHT_FILES)


def locate_adapter(path: str) -> Path:
    return _as_folder(path) or _download(path, None, ["adapter_config.json", "adapter_model.safetensors"])


def local_folder(folder: bytes) -> Path:
    """A worker on another machine has a Hub cache of its own, and fetches the same commit into it."""
    path = Path(os.fsdecode(folder))
    if path.is_dir() or path.parent.name != "snapshots" or not path.parents[1].name.startswith("models--"):
        return path
    name = path.parents[1].name.removeprefix("models--").replace("--", "/")
    return _download(name, path.name, _DESCRIPTION_FILES + _WEIGHT_FILES)


def stamp_of(folder: Path) -> str:
    return repr([(path.stat().st_size, path.stat().st_mtime_ns) for path in weight_files(folder) if path.exists()])


def weight_files(folder: Path) -> list[Path]:
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    if (index := folder / "model.safetensors.index.json").is_file():
        try:
            return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{index} is not a valid index of shards: {error!r}") from None
    if files := sorted(folder.glob("*.safetensors")):
        return files
    if not folder.is_dir():
        raise ValueError(f"there is no folder {folder} where the worker runs")
    raise ValueError(f"{folder} has no .safetensors weights; pickled ones (.bin, .pt) are never loaded")


def _as_folder(model: str) -> Path | None:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 - pathlib's raises on an unknown user
    if os.path.isdir(path):  # noqa: PTH112 - pathlib's raises on a name that is too long
        return path.resolve()
    if os.path.lexists(path):
        raise ValueError(f"{model} is a file; name the folder that holds config.json and the safetensors weights")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise ValueError(f"there is no folder {model}, and that is not a Hugging Face Hub name")
    return None


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class SlowOnly(tqdm):
        """No bar for files that are already here."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1})  # type: ignore[no-untyped-call]

    try:
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=patterns, ignore_patterns=_SKIPPED, tqdm_class=SlowOnly
            )
        )
    except Exception as error:  # the Hub client's errors share no base class with its HTTP library's
        raise ValueError(f"{model} is not a folder, and could not be fetched from the Hub: {error}") from error
