"""Finds and pins the models that a plugin's parameters name. It runs in the server's process, and imports no plugin."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from continuo.configs.errors import BadInputError
from continuo.configs.model_entry import ModelEntry
from continuo.configs.pins import PinnedParameter
from continuo.configs.server_paths import hide_from_clients
from continuo.engine.checkpoint import hub
from continuo.engine.checkpoint.listing import FolderListing, Found, Listing, Selection
from continuo.engine.checkpoint.locate import as_folder, locate
from continuo.engine.checkpoint.selection import CONFIG_FILES, shard_names, weight_names
from continuo.engine.checkpoint.tokenizer import TOKENIZER_FILES
from continuo.engine.pinning.pins import Pins
from continuo.engine.pinning.plugins import files_under
from continuo.engine.plugins.registry import parameters_of, plugin_name

_VOICES = "rhasspy/piper-voices"
_VOICE_NAME = re.compile(r"(?P<locale>(?P<language>[a-z]+)_[A-Z]+)-(?P<speaker>\w+)-(?P<quality>\w+)")
_MODEL_PARAMETER = re.compile(r"(\w+_)?(model|weights|checkpoint|adapter|voice)(_(path|dir|folder|file))?")


class Located(NamedTuple):
    """A model's files, on this machine."""

    found: Found
    file_name: str = ""  # if the model is one file

    @property
    def path(self) -> Path:
        return self.found.folder / self.file_name


def locate_whisper(model: str, revision: str | None = None) -> Located:
    def description(listing: Listing) -> list[str]:
        if "config.json" not in listing:
            raise BadInputError(f"{model} has no config.json, so it is not a transformers checkpoint")
        model_type = listing.read_json("config.json").get("model_type")
        if model_type != "whisper":
            raise BadInputError(f"{model} is of the type {model_type}, not whisper")
        if "adapter_config.json" in listing:
            raise BadInputError(f"{model} holds an adapter_config.json; merge the adapter into the model's weights")
        if listing.may_lack("generation_config.json"):
            raise BadInputError(f"{listing.title} has no generation_config.json")
        return listing.glob(*CONFIG_FILES, *TOKENIZER_FILES, "normalizer.json")

    return Located(locate(model, revision, Selection(description, weight_names)))


def locate_pipeline(model: str, revision: str | None = None) -> Located:
    return Located(locate(model, revision, Selection(_pipeline_description, _pipeline_weights)))


def locate_voice(voice: str, revision: str | None = None) -> Located:
    """Finds a Piper voice: a name such as en_US-ljspeech-medium, or an .onnx file with its .onnx.json beside it."""
    if voice.endswith(".onnx"):
        path = Path(voice).expanduser()
        if not path.is_file():
            raise BadInputError(f"there is no file {path}")
        folder = path.parent.resolve()
        return Located(Found(folder, [f"{path.name}.json", path.name], FolderListing(folder)), path.name)
    parts = _VOICE_NAME.fullmatch(voice)
    if not parts:
        raise BadInputError(f"{voice!r} is neither an .onnx file nor a name such as en_US-ljspeech-medium")
    name = "/".join([*parts.group("language", "locale", "speaker", "quality"), f"{voice}.onnx"])
    selection = Selection(lambda listing: [f"{name}.json"], lambda listing: [name])
    try:
        return Located(hub.snapshot(_VOICES, revision, selection, lambda folder: None), name)
    except ValueError as error:
        raise BadInputError(f"the voice {voice} could not be fetched: {error}") from None


# For each built-in plugin, the parameter that names its model, and how to find that.
_BUILT_IN: dict[str | None, tuple[str, Callable[[str, str | None], Located]]] = {
    "whisper": ("model", locate_whisper),
    "piper": ("voice", locate_voice),
    "stable-diffusion": ("model", locate_pipeline),
    "wan": ("model", locate_pipeline),
}


class PluginSources:
    """Pins each of an entry's models once. Its methods block."""

    def __init__(self, entry: ModelEntry) -> None:
        self._entry = entry
        self._pins = Pins()
        self._pinned: dict[tuple[str, str | None], PinnedParameter] = {}

    def pin(self, stage: str, may_download: bool = True) -> dict[str, PinnedParameter]:
        """Pins the models that a stage's parameters name, and returns them by parameter."""
        parameters = parameters_of(self._entry, stage)
        revision = str(parameters["revision"]) if parameters.get("revision") is not None else None
        pinned = {}
        for name, value in parameters.items():
            may_name_a_model = isinstance(value, str | os.PathLike) or type(value) is int
            if not may_name_a_model:
                continue
            if parameter := self._pin_parameter(name, str(value), revision, may_download):
                pinned[name] = parameter
        return pinned

    def close(self) -> None:
        self._pins.close()

    def _pin_parameter(self, name: str, value: str, revision: str | None, may_download: bool) -> PinnedParameter | None:
        path = Path(os.path.expanduser(value))  # noqa: PTH111 - pathlib's raises on an unknown user
        is_local = bool(value) and os.path.exists(path)  # noqa: PTH110 - pathlib's raises on a long text
        if is_local or value.endswith(".onnx"):
            hide_from_clients(value)
        model_parameter, locate_model = _BUILT_IN.get(plugin_name(self._entry), (None, None))
        names_a_model = name == model_parameter if locate_model else _MODEL_PARAMETER.fullmatch(name)
        if not names_a_model:
            return None
        key = (value, revision)
        if key not in self._pinned:
            if locate_model and (is_local or may_download):
                self._pinned[key] = self._pin(locate_model(value, revision), keeps_its_path=False)
            elif is_local:
                self._pinned[key] = self._pin(_locate_any(path), keeps_its_path=True)
        return self._pinned.get(key)

    def _pin(self, located: Located, keeps_its_path: bool) -> PinnedParameter:
        found = located.found
        folder = self._pins.pin(found.folder, found.names, repo=found.repo)
        return PinnedParameter(folder, os.fsencode(located.file_name), keeps_its_path)


def _locate_any(path: Path) -> Located:
    """Finds all that another package's plugin may read: a folder's files, or those that share a file's name."""
    folder = as_folder(str(path.absolute() if path.is_dir() else path.absolute().parent))
    assert folder
    file_name = "" if path.is_dir() else path.name
    return Located(Found(folder, files_under(folder, file_name), FolderListing(folder)), file_name)


def _components(listing: Listing) -> list[str]:
    """Returns the folders of a diffusers pipeline's components."""
    if "model_index.json" not in listing:
        raise BadInputError(f"{listing.title} has no model_index.json, so it is not a diffusers pipeline")
    index = listing.read_json("model_index.json")
    names = [name for name, kind in index.items() if isinstance(kind, list) and len(kind) == 2 and all(kind)]
    return [name for name in names if re.fullmatch(r"[^\W_]\w*", name)]


def _pipeline_description(listing: Listing) -> list[str]:
    names = ["model_index.json"]
    for folder in _components(listing):
        found = listing.glob(*(f"{folder}/{pattern}" for pattern in (*CONFIG_FILES, *TOKENIZER_FILES)))
        if not found:
            raise BadInputError(f"{listing.title} has no files for its {folder}")
        names += found
    return names


def _pipeline_weights(listing: Listing) -> list[str]:
    """Returns a pipeline's weight files, without variants such as fp16 and non_ema."""
    names = []
    for folder in _components(listing):
        if f"{folder}/config.json" not in listing or "tokenizer" in folder:
            continue  # it has no weights
        found = shard_names(listing, f"{folder}/diffusion_pytorch_model.safetensors")
        found = found or shard_names(listing, f"{folder}/model.safetensors")
        if not found:
            raise BadInputError(f"{listing.title} has no .safetensors weights for its {folder}")
        names += found
    return names
