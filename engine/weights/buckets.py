"""Copies the tensors of a weight update into buckets, each of which becomes one file."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from continuo.configs.errors import BadInputError

_BUCKET_BYTES = 64 << 20


def in_buckets(named_tensors: Any) -> Iterator[dict[str, Any]]:
    """Yields contiguous CPU copies of the tensors, by name. A name that comes again starts a new bucket."""
    bucket: dict[str, Any] = {}
    size = 0
    for name, tensor in _pairs(named_tensors):
        if hasattr(tensor, "full_tensor"):  # a shard from FSDP
            tensor = tensor.full_tensor()
        if not hasattr(tensor, "dtype") or getattr(tensor, "is_meta", False):
            raise BadInputError(f"the weight {name} must be a tensor with values, not {type(tensor).__name__}")
        if name in bucket or size >= _BUCKET_BYTES:
            yield bucket
            bucket = {}
            size = 0
        bucket[name] = _dense_copy(name, tensor)
        size += bucket[name].nbytes
    if bucket:
        yield bucket


def _dense_copy(name: str, tensor: Any) -> Any:
    import torch  # only now: the front imports this module

    try:
        copy = torch.as_tensor(tensor).detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    except (TypeError, RuntimeError) as error:
        raise BadInputError(f"the weight {name} cannot be copied as a dense tensor: {error}") from None
    if copy.is_complex():
        raise BadInputError(f"the weight {name} is {tensor.dtype}, not float32, float16 or bfloat16")
    return copy


def _pairs(given: Any) -> Iterator[tuple[str, Any]]:
    """Yields each name and tensor from a mapping, from pairs, or from an iterable of either."""
    if isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[0], str):
        yield given[0], given[1]
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes) and not hasattr(given, "dtype"):
        items = given.items() if isinstance(given, Mapping) else given
        for item in items:
            yield from _pairs(item)
    else:
        raise BadInputError(f"an update is made of pairs of a name and a tensor, and this has a {type(given).__name__}")
