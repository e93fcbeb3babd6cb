"""Gives typed access to a GGUF model's keys and tensors, and notes which keys nothing has read."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.gguf.header import Array, Header, shown
from continuo.engine.checkpoint.gguf.index import StoredTensor

Json = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 25)]
Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 25)]
Factor = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

_REQUIRED: Any = object()
_LAYER = re.compile(r"blk\.(\d{1,5})\.")
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


class Keys:
    """The keys that begin with a prefix, by the rest of their names."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self._prefix = prefix
        self.values = {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
        self._unread = set(self.values)

    def get(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        self._unread.discard(name)
        if name not in self.values:
            if default is _REQUIRED:
                raise BadInputError(f"it lacks the key {self._prefix}{name}")
            return default
        value = self.values[name]
        try:
            return msgspec.convert(value.tolist() if isinstance(value, Array) else value, kind)
        except (msgspec.ValidationError, UnicodeDecodeError) as error:
            raise BadInputError(f"its key {shown(self._prefix + name)} is not valid: {shown(str(error))}") from None

    def expect(self, name: str, *allowed: Any, advice: str = "") -> None:
        """Refuses a key that is there and has any other value."""
        value = self.get(name, Any, allowed[0])
        if value not in allowed:
            raise self.unsupported(name, f" as {shown(str(value))}{advice}")

    def skip(self, *names: str) -> None:
        """Accepts keys that change no answer."""
        self._unread.difference_update(names)

    def skip_all(self, *prefixes: str) -> None:
        """Accepts the keys of a part that the model lacks."""
        self.skip(*(name for name in self.values if name.startswith(prefixes)))

    def check_all_read(self, advice: str = "") -> None:
        if self._unread:
            raise self.unsupported(min(self._unread), advice)

    def unsupported(self, name: str, rest: str = "") -> BadInputError:
        return BadInputError(f"its key {shown(self._prefix + name)} is not supported{rest}")


class GGUFModel(Keys):
    """A model's shards, put together. Its own keys are those of its architecture."""

    def __init__(self, headers: Sequence[Header], paths: Sequence[Path]) -> None:
        self.all_values = headers[0].values
        self.tensors = _joined_tensors(headers, paths)
        self.architecture: str = Keys(self.all_values, "general.").get("architecture", str)
        self._paths = paths
        super().__init__(self.all_values, f"{self.architecture}.")

    @functools.cached_property
    def num_layers(self) -> int:
        """The number of layers, less those that only draft tokens."""
        stored = {int(found[1]) for name in self.tensors if (found := _LAYER.match(name))}
        count: int = self.get("block_count", Size) - self.get("nextn_predict_layers", Count, 0)
        if not 0 < count <= len(stored) or not stored.issuperset(range(count)):
            raise BadInputError(f"its block_count gives it {count} layers, and it has tensors for {len(stored)}")
        return count

    def size(self, name: str, default: Any = _REQUIRED) -> Any:
        """Returns a key that is some tensor's size, or a factor of one."""
        size = self.get(name, Size, default)
        self.check_size(name, size or 1)
        return size

    def check_size(self, name: str, size: int) -> None:
        """Refuses a size that no tensor has room for, before anything is allocated by it."""
        if size > max((max(tensor.shape) for tensor in self.tensors.values()), default=0):
            raise BadInputError(f"its key {self._prefix}{name} implies a size of {size}, which no tensor has")

    def by_layer(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """Returns a value for each layer, of a key that is one value or a list."""
        values = self.get(name, kind | list[kind], default)
        if not isinstance(values, list):
            return [values] * self.num_layers
        if len(values) < self.num_layers:
            raise BadInputError(f"its key {self._prefix}{name} has {len(values)} values for {self.num_layers} layers")
        return values[: self.num_layers]

    def layers_with(self, name: str) -> list[bool]:
        """Tells for each layer whether it has this tensor."""
        return [f"blk.{index}.{name}" in self.tensors for index in range(self.num_layers)]

    def has(self, *names: str) -> bool:
        """Tells whether any layer has one of these tensors."""
        return any(any(self.layers_with(name)) for name in names)

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise BadInputError(f"it lacks the tensor {name}")
        return self.tensors[name]

    def take_factors(self, name: str, count: int) -> list[float] | None:
        """Removes a tensor that belongs in the config, and returns its values. They are ones before a download."""
        tensor = self.tensors.pop(name, None)
        if not tensor:
            return None
        if (tensor.type, tensor.shape) != ("F32", (count,)):
            raise BadInputError(f"its tensor {name} is {tensor.type} {list(tensor.shape)}, and not F32 [{count}]")
        path = self._paths[tensor.shard]
        values = np.fromfile(path, "<f4", count, offset=tensor.offset) if path.is_file() else np.ones(count)
        if len(values) != count or not (np.isfinite(values) & (values > 0)).all():
            raise BadInputError(f"it is corrupt: the tensor {name} has a factor that is not a positive number")
        return list(values.tolist())


def _joined_tensors(headers: Sequence[Header], paths: Sequence[Path]) -> dict[str, StoredTensor]:
    """Returns the tensors of all shards, once it has checked that they were split from one file."""
    first = headers[0].values
    total = sum(len(header.tensors) for header in headers)
    tensors: dict[str, StoredTensor] = {}
    for number, (header, path) in enumerate(zip(headers, paths, strict=True)):
        split = Keys(header.values, "split.")
        stated_number = split.get("no", Count, 0)
        stated_count = split.get("count", Count, 0) or 1
        if (stated_number, stated_count) != (number, len(headers)):
            raise BadInputError(
                f"{path.name} is file {stated_number + 1} of {stated_count} by its header, and file {number + 1} of "
                f"{len(headers)} by its name. The names of a split model end as in -00001-of-00002.gguf"
            )
        others = {name: value for name, value in header.values.items() if name not in _SPLIT_KEYS}
        stated_total = split.get("tensors.count", Count, total)
        if (
            stated_total != first.get("split.tensors.count", total)
            or (number and any(first.get(name, value) != value for name, value in others.items()))
            or not tensors.keys().isdisjoint(header.tensors)
        ):
            raise BadInputError(f"{path.name} was not split from the same file as the shards before it")
        tensors |= header.tensors
    if stated_total != total:
        raise BadInputError(f"its shards have {total} tensors, not {stated_total}, so one is from another file")
    return tensors
