"""Selects the files of a checkpoint that are used. Only those are downloaded, pinned and shown to the loaders."""

import contextlib
import fnmatch
import functools
import glob
from pathlib import PurePosixPath

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.listing import Listing, Selection
from continuo.engine.checkpoint.tokenizer import TOKENIZER_FILES, VOCABULARY_FILES

CONFIG_FILES = (
    "config.json",
    "config.[0-9]*.json",  # for one version of transformers
    "config_sentence_transformers.json",
    "adapter_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "*quant*_config.json",
    "scheduler_config.json",
    "sentence_*_config.json",
    "tokenizer_config.json",
)
_SUPERSEDED_BY_TOKENIZER_JSON = ("*.model", "*.tiktoken")
_MODULE_FILES = ("modules.json", "[0-9]*_*/config.json")
_CODE_FILES = ("*.py", "*.json", "*.txt")  # a tokenizer's own code may read any of them
_GENERATION_CONFIG = "generation_config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (_ADAPTER_CONFIG, _ADAPTER_WEIGHTS)


def model_selection(with_tokenizer: bool = True, with_code: bool = False, with_weights: bool = True) -> Selection:
    description = functools.partial(_model_description, with_tokenizer=with_tokenizer, with_code=with_code)
    return Selection(description, _model_weights) if with_weights else Selection(description)


def tokenizer_selection(with_code: bool) -> Selection:
    """Selects the files that --tokenizer takes. A processor's config belongs to the model."""

    def description(listing: Listing) -> list[str]:
        if not listing.glob(*VOCABULARY_FILES):
            raise BadInputError(f"{listing.title} has no tokenizer")
        patterns = [*TOKENIZER_FILES, *_CODE_FILES] if with_code else _tokenizer_patterns(listing)
        return [name for name in listing.glob(*patterns) if name == "tokenizer_config.json" or not _is_models(name)]

    return Selection(description)


def generation_config_selection() -> Selection:
    def description(listing: Listing) -> list[str]:
        if _GENERATION_CONFIG not in listing:
            raise BadInputError(f"{listing.title} has no {_GENERATION_CONFIG}")
        return [_GENERATION_CONFIG]

    return Selection(description)


def adapter_selection() -> Selection:
    def description(listing: Listing) -> list[str]:
        if _ADAPTER_CONFIG not in listing:
            raise BadInputError(f"{listing.title} has no {_ADAPTER_CONFIG}")
        return [_ADAPTER_CONFIG, *listing.glob(*_tokenizer_patterns(listing))]

    return Selection(description, _adapter_weights)


def shard_names(listing: Listing, whole: str) -> list[str]:
    """Returns the file `whole` if it is listed, or else its index and the shards in that, or else nothing."""
    if whole in listing:
        return [whole]
    index = f"{whole}.index.json"
    if index not in listing:
        return []
    try:
        shards = sorted(set(listing.read_json(index)["weight_map"].values()))
        paths = [PurePosixPath(index).parent / shard for shard in shards]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadInputError(f"{listing.title}/{index} is not a valid index of shards: {error!r}") from None
    for path in paths:
        if _leaves_its_folder(path):
            raise BadInputError(f"the checkpoint in {listing.title} lists {path.name}, which is not in it")
    return [index, *map(str, paths)]


def weight_names(listing: Listing) -> list[str]:
    """Returns the files of the model's own weights, with their index if they have one."""
    if names := shard_names(listing, "model.safetensors"):
        return names
    loose = [name for name in listing.glob("*.safetensors") if not name.startswith(("consolidated", _ADAPTER_WEIGHTS))]
    if not loose or listing.may_lack("model.safetensors.index.json"):
        raise BadInputError(f"{listing.title} has no .safetensors weights; pickled ones (.bin, .pt) are never loaded")
    return loose


def _model_description(listing: Listing, with_tokenizer: bool, with_code: bool) -> list[str]:
    if "config.json" not in listing:
        message = f"{listing.title} has no config.json, so it is not a transformers checkpoint"
        if _ADAPTER_CONFIG in listing:
            message += "; it is a LoRA adapter, so name its base model and give it to --lora-modules"
        raise BadInputError(message)
    patterns = [*CONFIG_FILES, *_MODULE_FILES]
    patterns += [f"{glob.escape(folder)}/config.json" for folder in _module_folders(listing)]
    if with_tokenizer:
        if listing.may_lack("tokenizer.json") and not listing.glob(*VOCABULARY_FILES):
            raise BadInputError(f"{listing.title} has no tokenizer")
        if listing.may_lack("tokenizer_config.json"):
            raise BadInputError(f"{listing.title} has no tokenizer_config.json")
        patterns += [*TOKENIZER_FILES, *_CODE_FILES] if with_code else _tokenizer_patterns(listing)
    return [name for name in listing.glob(*patterns) if not name.endswith((".index.json", "trainer_state.json"))]


def _is_models(name: str) -> bool:
    """Tells whether a file describes a folder's model or its weights."""
    patterns = (*CONFIG_FILES, *_MODULE_FILES, "*.index.json", "trainer_state.json")
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _tokenizer_patterns(listing: Listing) -> list[str]:
    unread = _SUPERSEDED_BY_TOKENIZER_JSON if "tokenizer.json" in listing else ()
    return [pattern for pattern in TOKENIZER_FILES if pattern not in unread]


def _model_weights(listing: Listing) -> list[str]:
    of_modules = [f"{folder}/model.safetensors" for folder in _module_folders(listing)]
    adapter = _adapter_weights(listing) if _ADAPTER_CONFIG in listing else []
    return weight_names(listing) + adapter + [name for name in of_modules if name in listing]


def _adapter_weights(listing: Listing) -> list[str]:
    if _ADAPTER_WEIGHTS not in listing:
        raise BadInputError(f"{listing.title} has no {_ADAPTER_WEIGHTS}; pickled weights (.bin) are never loaded")
    return [_ADAPTER_WEIGHTS]


def _module_folders(listing: Listing) -> list[str]:
    """Returns the folders of sentence-transformers' modules. sentence_files.py reports a damaged list later."""
    modules = []
    if "modules.json" in listing:
        with contextlib.suppress(ValueError):
            modules = listing.read_json("modules.json", list)
    paths = [PurePosixPath(str(module.get("path") or "")) for module in modules if isinstance(module, dict)]
    return sorted({str(path) for path in paths if path.name and not _leaves_its_folder(path)})


def _leaves_its_folder(path: PurePosixPath) -> bool:
    return path.is_absolute() or ".." in path.parts
