"""Idefics3's vision tower and connector: square tiles in, embeddings for the decoder out."""

from collections.abc import Generator

import torch
from torch import Tensor

from continuo.configs.limits import blocks_for
from continuo.configs.model import ModelConfig
from continuo.engine.models.layers.block import Layers
from continuo.engine.models.layouts import SIGLIP
from continuo.engine.models.loader import LoadContext, Loader
from continuo.kernels.ops import Batch

_CONNECTOR = "model.connector.modality_projection.proj"


class VisionTower:
    def __init__(self, source: LoadContext, shape: ModelConfig, step_tokens: int) -> None:
        assert shape.vision
        self._ops, self._vision = ops, vision = source.ops, shape.vision
        load, width, side = Loader(source, vision.tower, SIGLIP), vision.tower.hidden_size, vision.patch_size
        self._patches = vision.tower.max_positions
        self.tiles_at_once = max(1, step_tokens // self._patches)
        kernel = load.read(f"{SIGLIP.embedding}.weight", width, 3, side, side).flatten(1)
        self._embedding = ops.pack_matrix([kernel], load.read(f"{SIGLIP.embedding}.bias", width))
        self._positions = ops.pack_vector(load.read(f"{SIGLIP.positions}.weight", self._patches, width))
        self._layers, self._final_norm = Layers(load), load.norm(SIGLIP.outer_norm)
        merged = width * vision.merged**2
        connector = ops.pack_matrix([source.weights.read(f"{_CONNECTOR}.weight", shape.hidden_size, merged)])
        self._connector = source.adapted(connector, [([_CONNECTOR], shape.hidden_size)], merged)
        self._state = self._layers.new_state(self.tiles_at_once * blocks_for(self._patches), self._patches)

    def encode(self, tiles: Tensor, adapter: int) -> Generator[None, None, Tensor]:
        """`tiles` is uint8 [tiles, side, side, 3], on the device. It pauses after each layer, for other work."""
        ops, batch = self._ops, self._batch(len(tiles))
        adapters = None
        if adapter:
            adapters = torch.ones(len(batch.positions), 2, device=ops.device)
            adapters[:, 0] = adapter - 1
        residual = ops.gather_rows(self._positions, batch.positions)
        update = ops.linear(self._as_patches(tiles).to(ops.dtype), self._embedding)
        for layer in self._layers:
            normed = ops.norm(residual, update, layer.attention_norm)
            attended = layer.attend(normed, batch, self._state.caches[0], self._state, adapters)
            update = layer.mlp(ops.norm(residual, layer.project(attended, adapters), layer.mlp_norm), adapters)
            yield
        hidden, side = ops.norm(residual, update, self._final_norm), self._vision.tile_size // self._vision.patch_size
        merged = _squares(hidden.view(len(tiles), side, side, -1), self._vision.merged).flatten(1)
        return self._connector(merged, None if adapters is None else adapters[: len(merged)])

    def _as_patches(self, tiles: Tensor) -> Tensor:
        vision = self._vision
        channels = zip(tiles.unbind(3), vision.mean, vision.deviation, strict=True)
        pixels = torch.stack([(values / 255 - mean) / deviation for values, mean, deviation in channels], 3)
        return _squares(pixels, vision.patch_size).permute(0, 3, 1, 2).flatten(1)

    def _batch(self, count: int) -> Batch:
        def counting(end: int) -> Tensor:
            return torch.arange(end, dtype=torch.int32, device=self._ops.device)

        tokens, blocks = counting(count * self._patches), counting(count * blocks_for(self._patches)).view(count, -1)
        return Batch(
            tokens // self._patches, tokens % self._patches, counting(count + 1) * self._patches, tokens, blocks, blocks
        )


def _squares(grids: Tensor, side: int) -> Tensor:
    """[grids, height, width, channels] as [squares, side, side, channels], row by row."""
    count, height, width, channels = grids.shape
    cut = grids.view(count, height // side, side, width // side, side, channels)
    return cut.transpose(2, 3).reshape(-1, side, side, channels)
