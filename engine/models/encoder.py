"""BERT's encoder, which normalises after each half of a layer."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from continuo.configs.model import ModelConfig
from continuo.engine.models.layers.block import Layers
from continuo.engine.models.loader import Loader
from continuo.engine.models.model import ModelState
from continuo.engine.models.tables import load_embedding
from continuo.kernels.ops import Batch


def places_of(
    shape: ModelConfig, token_ids: NDArray[np.int32], segments: Sequence[tuple[int, int]]
) -> NDArray[np.int32]:
    """Finds each token's row in the encoder's table. Each token type has a row for every position, and one more.

    That last row is for RoBERTa's pad token, which has a position of its own and does not count towards the others'.
    """
    places = np.arange(len(token_ids), dtype=np.int32)
    if shape.position_offset:
        is_pad = token_ids == shape.position_offset - 1
        places -= is_pad.cumsum(dtype=np.int32)
        places[is_pad] = shape.max_positions
    token_types = np.zeros_like(places)
    for start, token_type in segments:
        token_types[start:] = token_type
    return places + token_types * np.int32(shape.max_positions + 1)


class Encoder:
    is_recordable = True

    def __init__(self, load: Loader) -> None:
        self.shape, self.ops = shape, ops = load.shape, load.ops
        layout, hidden, offset = load.layout, shape.hidden_size, shape.position_offset
        self._embedding = load_embedding(load)
        stored = load.read(f"{layout.positions}.weight", offset + shape.max_positions, hidden).float()
        positions = torch.cat([stored[offset:], stored[offset - 1][None]])  # see `places_of`
        segments = load.read(f"{layout.segments}.weight", shape.num_segments, hidden).float()
        self._places = ops.pack_vector((segments[:, None] + positions).flatten(0, 1))
        self._first_norm = load.norm(layout.outer_norm)
        self._layers = Layers(load)

    def new_state(self, num_blocks: int, max_model_len: int) -> ModelState:
        return self._layers.new_state(num_blocks, max_model_len)

    def forward(self, batch: Batch, state: ModelState) -> Tensor:
        ops, adapters = self.ops, state.adapter_choices(self.ops, batch)
        places = batch.positions if state.places is None else state.places[: len(batch.positions)]
        x = self._embedding(batch, adapters)
        x = ops.norm(x, ops.gather_rows(self._places, places), self._first_norm)
        for layer in self._layers:
            attended = layer.attend(x, batch, state.caches[0], state, adapters)
            x = ops.norm(x, layer.project(attended, adapters), layer.attention_norm)
            x = ops.norm(x, layer.mlp(x, adapters), layer.mlp_norm)
        return x
