"""Whole tensors, by name, as a dock's shipment."""

from collections.abc import Mapping

import torch
from torch import Tensor

from continuo.engine.orchestrator.transfer.dock import Dock, Outcome
from continuo.engine.orchestrator.transfer.records import Wanted
from continuo.engine.orchestrator.transfer.rows import Rows

Layouts = dict[str, tuple[str, tuple[int, ...]]]


def offer_parcel(dock: Dock, shipment: int, tensors: Mapping[str, Tensor]) -> Layouts:
    """It offers copies on the host, so the device's memory is free for the next call."""
    copies = {
        name: own.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, own in tensors.items()
    }
    dock.offer(shipment, _as_rows(copies))
    return {name: (str(own.dtype).removeprefix("torch."), tuple(own.shape)) for name, own in copies.items()}


def fetch_parcel(dock: Dock, source: str, shipment: int, layouts: Layouts) -> tuple[dict[str, Tensor], Outcome]:
    tensors = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in layouts.items()}
    wanted = {name: Wanted(rows) for name, rows in _as_rows(tensors).items()}
    return tensors, dock.fetch(shipment, source, wanted).result()


def _as_rows(tensors: Mapping[str, Tensor]) -> dict[bytes, Rows]:
    return {
        name.encode(): Rows([own.view(-1, own.shape[-1] if own.ndim else 1)])
        for name, own in tensors.items()
        if own.numel()
    }
