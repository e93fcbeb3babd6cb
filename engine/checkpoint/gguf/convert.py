"""Makes the small files of a checkpoint from a GGUF model's headers, and pins them beside the model's own files.

Every loader then reads one ordinary folder, as it does after --hf-overrides.
"""

import json
import os
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from continuo.configs.errors import BadInputError
from continuo.configs.pins import PinnedFile, Stamp
from continuo.engine.checkpoint import hub
from continuo.engine.checkpoint.description import cached
from continuo.engine.checkpoint.gguf.architectures import architecture_of
from continuo.engine.checkpoint.gguf.generation import pooling_files, sampling_defaults
from continuo.engine.checkpoint.gguf.header import MOST_HEADER_BYTES, Array, CutShortError, Header, read_header
from continuo.engine.checkpoint.gguf.index import FLOAT_TYPES, INDEX_FILE, Index
from continuo.engine.checkpoint.gguf.metadata import GGUFModel
from continuo.engine.checkpoint.gguf.vocabulary import Vocabulary
from continuo.engine.checkpoint.gguf.weight_recipes import plan_weights, repeats_key_heads
from continuo.engine.checkpoint.listing import Found
from continuo.engine.pinning.digests import digest_of_bytes

_REMOTE_HEADER_BYTES = (1 << 20, 16 << 20, MOST_HEADER_BYTES)  # which are tried in turn
_NO_STAMP = Stamp(0, 0, 0, 0)


class Wanted(NamedTuple):
    """The parts of the file that nothing takes the place of. One that is not wanted cannot be refused."""

    tokenizer: bool = False
    sampling_defaults: bool = False


class Converted(msgspec.Struct, frozen=True):
    files: tuple[PinnedFile, ...]
    index: Index


class _Tokenizer(msgspec.Struct):
    files: dict[str, bytes]
    stop_ids: list[int]


def convert(found: Found, names: list[str], wanted: Wanted) -> Converted:
    """Reads the headers of these files. Of one that is yet to be downloaded, only the header is fetched."""
    headers = [_header_of(found, name, shard) for shard, name in enumerate(names)]
    try:
        model = GGUFModel(headers, [found.folder / name for name in names])
        contents, index = _small_files(model, names, wanted)
    except BadInputError as error:
        raise BadInputError(f"{_title(found, names[0])} cannot be used: {error}") from None
    files = (
        PinnedFile(name=os.fsencode(name), digest=digest_of_bytes(content), stamp=_NO_STAMP, content=content)
        for name, content in contents.items()
    )
    return Converted(tuple(files), index)


def _title(found: Found, name: str) -> str:
    return f"{name} of {found.repo}" if found.repo and not (found.folder / name).exists() else str(found.folder / name)


def _header_of(found: Found, name: str, shard: int) -> Header:
    path = found.folder / name
    title = _title(found, name)
    if not found.repo or path.exists():
        return read_header(path, title, shard)
    sizes = iter(_REMOTE_HEADER_BYTES)
    with tempfile.TemporaryDirectory(prefix="continuo-header-") as folder:
        while True:
            asked = next(sizes)
            start, file_size = hub.read_start(found.repo, found.folder.name, name, asked)
            Path(folder, "start").write_bytes(start)
            try:
                return read_header(Path(folder, "start"), title, shard, file_size)
            except CutShortError:
                if len(start) < asked or asked == MOST_HEADER_BYTES:
                    raise


def _small_files(model: GGUFModel, names: list[str], wanted: Wanted) -> tuple[dict[str, bytes], Index]:
    architecture = architecture_of(model)
    config = architecture.config(model)
    pooling = pooling_files(model)
    model.check_all_read()
    tensors, recipes = plan_weights(model, config, architecture.interleaves_rope)
    index = Index(
        shards=tuple(map(os.fsencode, names)),
        tensors=tensors,
        recipes=recipes,
        repeats_key_heads=repeats_key_heads(model),
    )
    tokenizer = _tokenizer(model, wanted.tokenizer)
    values = {
        "config.json": config | {"dtype": _main_dtype(index), "eos_token_id": tokenizer.stop_ids or None},
        "generation_config.json": sampling_defaults(model) if wanted.sampling_defaults and not pooling else {},
        **pooling,
    }
    contents = {name: json.dumps(value).encode() for name, value in values.items()}
    return contents | tokenizer.files | {INDEX_FILE: msgspec.json.encode(index)}, index


def _main_dtype(index: Index) -> str:
    """Returns the type of most weights, or for quantised ones bfloat16, in which no activation overflows."""
    sizes = Counter[str]()
    for tensor in index.tensors.values():
        sizes[FLOAT_TYPES.get(tensor.type, "bfloat16")] += tensor.num_weights
    return sizes.most_common(1)[0][0]


def _tokenizer(model: GGUFModel, with_files: bool) -> _Tokenizer:
    """Converts the tokenizer, through the disk cache, since that decodes every token and merge."""

    def compute() -> _Tokenizer:
        vocabulary = Vocabulary(model)
        return _Tokenizer(vocabulary.files() if with_files else {}, vocabulary.stop_ids())

    keys = {
        name: (str(value.dtype), xxhash.xxh3_128_hexdigest(value.data)) if isinstance(value, Array) else value
        for name, value in model.all_values.items()
        if name.startswith("tokenizer.")
    }
    return cached(None, ("gguf", model.architecture, with_files, keys), _Tokenizer, compute)
