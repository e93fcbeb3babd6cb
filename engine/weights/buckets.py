"""Groups the tensors of a weight update into buckets, each of which becomes one file."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from continuo.configs.errors import BadInputError

_BUCKET_BYTES = 64 << 20


def in_buckets(named_tensors: Any) -> Iterator[dict[str, Any]]:
    """Yields dense CPU tensors by name, no two of which share memory. A name that comes again starts a new bucket."""
    # A generator may refill one buffer for each tensor. A dict's tensors all exist at once, so they need no copy.
    may_be_refilled = type(named_tensors) not in (dict, OrderedDict)
    bucket: dict[str, Any] = {}
    size = 0
    storages: set[int] = set()  # the addresses of the bucket's memory
    for name, tensor in _pairs(named_tensors):
        if hasattr(tensor, "full_tensor"):  # a shard from FSDP
            tensor = tensor.full_tensor()
        if not hasattr(tensor, "dtype") or getattr(tensor, "is_meta", False):
            raise BadInputError(f"the weight {name} must be a tensor with values, not {type(tensor).__name__}")
        if name in bucket or size >= _BUCKET_BYTES:
            yield bucket
            bucket = {}
            size = 0
            storages = set()
        dense = _dense_on_cpu(name, tensor, copy=may_be_refilled)
        if dense.untyped_storage().data_ptr() in storages:  # safetensors refuses tied weights
            dense = dense.clone()
        storages.add(dense.untyped_storage().data_ptr())
        bucket[name] = dense
        size += dense.nbytes
    if bucket:
        yield bucket


def _dense_on_cpu(name: str, tensor: Any, copy: bool) -> Any:
    import torch  # only now: the front imports this module

    try:
        detached = torch.as_tensor(tensor).detach()
        is_plain = type(detached) is torch.Tensor and detached.layout == torch.strided and not detached.is_neg()
        needs_copy = copy or not (is_plain and detached.is_contiguous())
        dense = detached.to("cpu", copy=needs_copy, memory_format=torch.contiguous_format)
    except (TypeError, RuntimeError) as error:
        raise BadInputError(f"the weight {name} cannot be copied as a dense tensor: {error}") from None
    if dense.is_complex():
        raise BadInputError(f"the weight {name} is {tensor.dtype}, not float32, float16 or bfloat16")
    return dense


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
