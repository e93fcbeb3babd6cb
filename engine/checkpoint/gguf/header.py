"""Reads one GGUF file's header with the gguf package, and refuses a file that is cut or corrupt."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import NDArray

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.gguf.index import StoredTensor
from continuo.engine.checkpoint.gguf.naming import MAGIC

# Each is several times what any model has. They bound the time and the memory that a corrupt count can cost.
MOST_HEADER_BYTES = 128 << 20
_MOST_TENSORS = 1 << 15
_MOST_KEYS = 1 << 12
_MOST_ELEMENTS = 1 << 22
_MOST_AXES = 4
_MOST_SHOWN = 80

_VERSIONS = (2, 3)
_PREAMBLE = struct.Struct("<4sIQQ")
_LENGTH = struct.Struct("<Q")
_OTHER_FILES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the model; fetch it with `git lfs pull`",
    b"<": "is a web page, not the model; download the file itself",
    **dict.fromkeys([b"lmgg", b"fmgg", b"tjgg"], "is in the GGML format, which came before GGUF; convert it again"),
}


class CutShortError(BadInputError):
    """The bytes end inside the header."""


class Array(NamedTuple):
    """An array as it is stored, since decoding a vocabulary takes long and is seldom needed."""

    dtype: type[np.generic] | None  # None for strings
    data: bytes

    def tolist(self) -> list[Any]:
        if self.dtype:
            return list(np.frombuffer(self.data, self.dtype).tolist())
        return list(self._strings())

    def _strings(self) -> Iterator[str]:
        end = 0
        while end < len(self.data):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.data, end)[0]
            yield self.data[start:end].decode()


class Header(NamedTuple):
    values: dict[str, Any]
    tensors: dict[str, StoredTensor]


def shown(text: str) -> str:
    """Returns a text from a file as a message may have it: short, quoted, and with no control characters."""
    return repr(text[:_MOST_SHOWN]) + ("..." if len(text) > _MOST_SHOWN else "")


def read_header(path: Path, title: str, shard: int = 0, file_size: int | None = None) -> Header:
    """Reads a header. With a `file_size`, `path` holds only the start of the file."""
    try:
        with path.open("rb") as file:
            _check_preamble(file.read(2 * _PREAMBLE.size))
        reader = _Reader(path)
        values = {name: _value_of(field) for name, field in reader.fields.items() if not name.startswith("GGUF.")}
        return Header(values, _tensors_of(reader, shard, file_size or len(reader.data)))
    except BadInputError as error:
        raise type(error)(f"{title} {error}") from None
    except OSError as error:
        raise BadInputError(f"cannot read {title}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInputError(f"{title} is corrupt: its header has a text that is not UTF-8") from None
    except (ValueError, KeyError) as error:  # the package's own checks
        raise BadInputError(f"{title} is corrupt: {shown(str(error.args[0]))}") from None


class _Reader(GGUFReader):
    """The package's reader, with a bound on every read, and with each array taken in one piece.

    Its own way makes two numpy arrays for each token, which takes most of a minute for a large vocabulary.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        self._check_end(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).tobytes())
        kind = GGUFValueType(kind)
        if count > _MOST_ELEMENTS or kind == GGUFValueType.ARRAY:
            raise BadInputError(f"is corrupt: its header has an array of {count} elements of the type {kind.name}")
        start = orig_offs + 12
        if kind == GGUFValueType.STRING:
            size = self._end_of_strings(start, count) - start
        else:
            size = count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return 12 + size, [self._get(start, np.uint8, size)], [0], [GGUFValueType.ARRAY, kind]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Keeps the tensors' records. The package would go on to view their data, which may not be here."""
        self.records = fields

    def _end_of_strings(self, end: int, count: int) -> int:
        data = self.data[:MOST_HEADER_BYTES].data
        unpack = _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += _LENGTH.size + unpack(data, end)[0]
        except (struct.error, OverflowError):
            self._check_end(end + _LENGTH.size)
        return end

    def _check_end(self, end: int) -> None:
        if end > MOST_HEADER_BYTES:
            raise BadInputError(f"is corrupt: a length in its header reaches to byte {end}")
        if end > len(self.data):
            raise CutShortError(f"is cut short or corrupt: its header goes on past its {len(self.data)} bytes")


def _check_preamble(start: bytes) -> None:
    if not MAGIC.startswith(start[: len(MAGIC)]):
        known = (cause for prefix, cause in _OTHER_FILES.items() if start.startswith(prefix))
        raise BadInputError(next(known, f"is not a GGUF file: it begins with {start[: len(MAGIC)]!r}"))
    if len(start) < _PREAMBLE.size:
        raise BadInputError(f"is cut short: it has only {len(start)} bytes")
    _, version, num_tensors, num_keys = _PREAMBLE.unpack_from(start)
    if int.from_bytes(start[4:8], "big") in _VERSIONS:
        raise BadInputError("is big-endian; gguf-convert-endian, of the gguf package, makes it little-endian")
    if version not in _VERSIONS:
        raise BadInputError(f"has GGUF version {version}, and only versions 2 and 3 are read")
    if num_tensors > _MOST_TENSORS or num_keys > _MOST_KEYS:
        raise BadInputError(f"is corrupt: it claims to have {num_tensors} tensors and {num_keys} keys")


def _value_of(field: ReaderField) -> Any:
    if field.types[0] == GGUFValueType.ARRAY:
        return Array(GGUFReader.gguf_scalar_to_np.get(field.types[1]), field.parts[-1].tobytes())
    if field.types[0] == GGUFValueType.FLOAT32:
        return float(str(field.parts[-1][0]))  # the shortest decimal, which is what the source's config had
    return field.contents()


def _tensors_of(reader: _Reader, shard: int, file_size: int) -> dict[str, StoredTensor]:
    """Checks, as llama.cpp does, that each tensor begins where the one before it ends. That shows a wrong size."""
    tensors = {}
    alignment = int(reader.alignment)
    data_offset = int(reader.data_offset)
    end = 0
    for record in reader.records:
        sizes, type_number, offset = (part.tolist() for part in _bounded_parts(record))
        what = f"the tensor {shown(record.name)}"
        if type_number[0] not in GGML_QUANT_SIZES:
            raise BadInputError(f"has {what} of type {type_number[0]}, which the installed gguf package does not know")
        kind = GGMLQuantizationType(type_number[0])
        block_size, block_bytes = GGML_QUANT_SIZES[kind]
        if not math.prod(sizes) or sizes[0] % block_size:
            raise BadInputError(f"is corrupt: {what} has the sizes {sizes}, which {kind.name} cannot have")
        if record.name in tensors:
            raise BadInputError(f"is corrupt: it has {what} twice")
        if offset[0] != end + -end % alignment:
            raise BadInputError(f"is corrupt: {what} does not begin where the one before it ends")
        tensors[record.name] = tensor = StoredTensor(
            shard=shard,
            offset=data_offset + offset[0],
            type=kind.name,
            shape=tuple(reversed(sizes)),
            block_size=block_size,
            block_bytes=block_bytes,
        )
        end = offset[0] + tensor.num_bytes
    if tensors and data_offset + end > file_size:
        raise BadInputError(f"is cut short: it has {file_size} bytes, and its tensors need {data_offset + end}")
    return tensors


def _bounded_parts(record: ReaderField) -> list[NDArray[Any]]:
    """Returns a tensor's sizes, its type and its offset."""
    parts = record.parts[-3:]
    if not 1 <= len(parts[0]) <= _MOST_AXES:
        raise BadInputError(f"is corrupt: the tensor {shown(record.name)} has {len(parts[0])} axes")
    return parts
