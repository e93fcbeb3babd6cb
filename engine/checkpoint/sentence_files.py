"""Reads sentence-transformers' files, and refuses any module or key in them that cannot be honoured."""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from continuo.configs.errors import BadInputError
from continuo.configs.fates import HONOURED, Fate, Fates, check_keys, refused
from continuo.configs.files import read_json
from continuo.engine.checkpoint import sentence_fates as fates
from continuo.engine.checkpoint.listing import read_optional_json

Json = dict[str, Any]

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_NEED_NO_CONFIG = ("Normalize", "Dropout")
_UNKNOWN = refused()


class Module(NamedTuple):
    kind: str  # its class's name
    path: str
    file_name: str  # of its config
    config: Json


def find_sentence_file(folder: Path) -> str | None:
    """Returns the name of a file in the folder that only sentence-transformers writes, if there is one."""
    names = [MODULES_FILE, MODEL_FILE, *_TRANSFORMER_FILES]
    configs = [str(path.relative_to(folder)) for path in sorted(folder.glob("[0-9]*_*/config.json"))]
    in_modules = [name for name in configs if Path(name).parent.name.partition("_")[2] in fates.MODULES]
    return next((name for name in [*names, *in_modules] if (folder / name).is_file()), None)


def saved_model_type(folder: Path) -> Any:
    return read_optional_json(folder / MODEL_FILE).get("model_type", "SentenceTransformer")


def read_modules(folder: Path) -> list[Module]:
    """Lists the modules in the order that they run. The first is the transformer."""
    if not (folder / MODULES_FILE).is_file():
        raise BadInputError(
            f"{find_sentence_file(folder)} shows a sentence-transformers model, but {MODULES_FILE}, "
            "which says how it pools, is missing"
        )
    entries = read_json(folder / MODULES_FILE, list)
    # Every type is checked first, since an unsupported module explains more than an earlier module's unknown key.
    kinds = [_kind_of(entry) for entry in entries]
    if kinds[:1] != ["Transformer"] or entries[0].get("path"):
        raise BadInputError(f"{MODULES_FILE} must begin with a Transformer whose files are in the model's folder")
    if kinds.count("Transformer") > 1:
        raise BadInputError(f"{MODULES_FILE} has a second Transformer")
    others = [_read_module(folder, kind, entry) for kind, entry in zip(kinds[1:], entries[1:], strict=True)]
    return [_read_transformer(folder), *others]


def read_sentence_config(folder: Path) -> Json:
    saved = read_optional_json(folder / MODEL_FILE)
    unlisted = _UNKNOWN if _saving_version(saved) > fates.LISTED_VERSION else fates.NOT_READ
    config = _checked(saved, fates.MODEL, MODEL_FILE, unlisted)
    _check_requirements(config.get("requirements"))
    return config


def _saving_version(sentence_config: Json) -> tuple[int, ...]:
    """Returns the major and minor version of the library that wrote the file, or an empty tuple."""
    versions = sentence_config.get("__version__")
    version = versions.get("sentence_transformers") if isinstance(versions, dict) else versions
    return tuple(map(int, re.findall(r"\d+", str(version))[:2]))


def _kind_of(entry: Any) -> str:
    class_path = _checked(entry, fates.ENTRY, f"an entry of {MODULES_FILE}").get("type")
    package, _, kind = str(class_path).rpartition(".")
    if package.partition(".")[0] != "sentence_transformers":
        fate = refused("it is not a part of sentence-transformers")
    else:
        fate = fates.MODULES.get(kind, _UNKNOWN)
    check_keys({f"the module {class_path}": True}, {}, MODULES_FILE, fate)
    return kind


def _read_module(folder: Path, kind: str, entry: Json) -> Module:
    path = str(entry.get("path", ""))
    if path in ("", "..") or path != Path(path).name:
        raise BadInputError(f"in {MODULES_FILE}, the path {path!r} of {kind} is not a folder in the model's")
    file_name = f"{path}/config.json"
    if kind not in _NEED_NO_CONFIG and not (folder / file_name).is_file():
        raise BadInputError(f"{MODULES_FILE} lists the module {kind}, but {file_name} is missing")
    config = _checked(read_optional_json(folder / file_name), fates.MODULE_CONFIGS[kind], file_name)
    return Module(kind, path, file_name, config)


def _read_transformer(folder: Path) -> Module:
    """Reads the Transformer module. Its config gets every group of keywords, under that group's current name."""
    file_name = next((name for name in _TRANSFORMER_FILES if read_optional_json(folder / name)), _TRANSFORMER_FILES[0])
    config = _checked(read_optional_json(folder / file_name), fates.TRANSFORMER, file_name)
    for name, old_name, table in (
        ("model_kwargs", "model_args", fates.MODEL_KWARGS),
        ("config_kwargs", "config_args", fates.MODEL_KWARGS),
        ("processor_kwargs", "tokenizer_args", fates.TOKENIZER_KWARGS),
    ):
        saved_as = old_name if old_name in config else name
        config[name] = _checked(config.get(saved_as, {}), table, f"{saved_as} of {file_name}")
    where = f"processing_kwargs of {file_name}"
    processing = _checked(config.get("processing_kwargs", {}), fates.PROCESSING, where)
    config["processing_kwargs"] = {
        "common": _checked(processing.get("common", {}), fates.TEXT_PROCESSING, where),
        "text": _checked(processing.get("text", {}), fates.TEXT_PROCESSING, where),
        "chat_template": processing.get("chat_template", {}),
    }
    check_keys(config["processing_kwargs"]["chat_template"], fates.TEMPLATE_PROCESSING, where, HONOURED)
    for name, modality in config.get("modality_config", {}).items():
        if name in ("text", "message"):
            _checked(modality, fates.MODALITY, f"modality_config of {file_name}")
    return Module("Transformer", "", file_name, config)


def _check_requirements(requirements: Any) -> None:
    """Checks the version of transformers that a model requires. No other library reads the model here."""
    from transformers.utils.versions import require_version

    wanted = requirements.get("transformers") if isinstance(requirements, dict) else None
    specifier = wanted.get("specifier") if isinstance(wanted, dict) else wanted
    if not isinstance(specifier, str):
        return
    try:
        with contextlib.suppress(ValueError):  # sentence-transformers too skips one that it cannot parse
            require_version(f"transformers{specifier.replace(' ', '')}")
    except ImportError as error:
        raise BadInputError(f"in {MODEL_FILE}, requirements are not met: {error}") from None


def _checked(values: Any, table: Fates, where: str, unlisted: Fate = _UNKNOWN) -> Json:
    """Checks an object's keys against their fates, and returns those that are not null."""
    if not isinstance(values, dict):
        raise BadInputError(f"{where} must be a JSON object")
    check_keys(values, table, where, unlisted)
    return {name: value for name, value in values.items() if value is not None}
