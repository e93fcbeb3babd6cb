"""Whole tensors, by name, as a dock's shipment."""

from collections.abc import Mapping

import torch
from torch import Tensor

from continuo.engine.orchestrator.transport.transport import TensorTransport
from continuo.engine.tensor_rows import Outcome, TensorRows, Wanted

Layouts = dict[str, tuple[str, tuple[int, ...]]]


def offer_parcel(dock: TensorTransport, transfer_id: int, tensors: Mapping[str, Tensor]) -> Layouts:
    """It offers copies on the host, so the device's memory is free for the next call."""
    copies = {
        name: own.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, own in tensors.items()
    }
    dock.offer(transfer_id, _as_rows(copies))
    return {name: (str(own.dtype).removeprefix("torch."), tuple(own.shape)) for name, own in copies.items()}


def fetch_parcel(
    dock: TensorTransport, source: str, transfer_id: int, layouts: Layouts
) -> tuple[dict[str, Tensor], Outcome]:
    tensors = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in layouts.items()}
    wanted = {name: Wanted(rows) for name, rows in _as_rows(tensors).items()}
    return tensors, dock.fetch(transfer_id, source, wanted).result()


def _as_rows(tensors: Mapping[str, Tensor]) -> dict[bytes, TensorRows]:
    return {
        name.encode(): TensorRows([own.view(-1, own.shape[-1] if own.ndim else 1)])
        for name, own in tensors.items()
        if own.numel()
    }
