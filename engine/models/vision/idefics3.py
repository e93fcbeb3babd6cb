"""Idefics3's vision tower and connector: square tiles in, embeddings for the decoder out."""

from collections.abc import Generator

import torch
from torch import Tensor

from continuo.configs.limits import blocks_for
from continuo.configs.model import ModelConfig
from continuo.engine.models.families.idefics3 import TOWER_NAMES
from continuo.engine.models.layers.block import Blocks
from continuo.engine.models.loader import LoadContext, Loader
from continuo.kernels.ops import Batch

_CONNECTOR = "model.connector.modality_projection.proj"


class Idefics3Tower:
    """A `VisionTower`. Each tile is one sequence of patches, which attend to one another."""

    def __init__(self, context: LoadContext, model_config: ModelConfig, step_tokens: int) -> None:
        """`step_tokens` is about how many patches one call of `encode` may compute."""
        assert model_config.vision
        ops = context.ops
        vision = model_config.vision
        self._ops = ops
        self._vision = vision
        self._patches_per_tile = vision.tower.max_positions
        self.tiles_at_once = max(1, step_tokens // self._patches_per_tile)

        loader = Loader(context, vision.tower, TOWER_NAMES)
        width = vision.tower.hidden_size
        kernel = loader.read(f"{TOWER_NAMES.embedding}.weight", width, 3, vision.patch_size, vision.patch_size)
        self._embedding = ops.pack_matrix([kernel.flatten(1)], loader.read(f"{TOWER_NAMES.embedding}.bias", width))
        self._positions = ops.pack_vector(loader.read(f"{TOWER_NAMES.positions}.weight", self._patches_per_tile, width))
        self._blocks = Blocks(loader)
        self._final_norm = loader.norm(TOWER_NAMES.outer_norm)

        merged_width = width * vision.merged**2
        connector = ops.pack_matrix(
            [context.weights.read(f"{_CONNECTOR}.weight", model_config.hidden_size, merged_width)]
        )
        self._connector = context.linear_with_lora(connector, [([_CONNECTOR], model_config.hidden_size)], merged_width)

        num_kv_blocks = self.tiles_at_once * blocks_for(self._patches_per_tile)
        self._state = self._blocks.new_state(num_kv_blocks, self._patches_per_tile)

    def encode(self, tiles: Tensor, adapter: int) -> Generator[None, None, Tensor]:
        ops = self._ops
        batch = self._batch(len(tiles))
        adapters = None
        if adapter:
            adapters = torch.ones(len(batch.positions), 2, device=ops.device)  # each row: an index, and the weight 1
            adapters[:, 0] = adapter - 1
        residual = ops.gather_rows(self._positions, batch.positions)
        update = ops.linear(self._as_patches(tiles).to(ops.dtype), self._embedding)
        for block in self._blocks:
            normed = ops.norm(residual, update, block.mixer_norm)
            mixed = block.mix(normed, batch, self._state.caches[0], self._state, adapters)
            normed = ops.norm(residual, block.project(mixed, adapters), block.ffn_norm)
            update = block.ffn(normed, adapters)
            yield
        hidden = ops.norm(residual, update, self._final_norm)
        side = self._vision.tile_size // self._vision.patch_size
        merged = _squares(hidden.view(len(tiles), side, side, -1), self._vision.merged).flatten(1)
        return self._connector(merged, None if adapters is None else adapters[: len(merged)])

    def _as_patches(self, tiles: Tensor) -> Tensor:
        """Normalises the pixels, and returns a row of them for each patch."""
        vision = self._vision
        channels = zip(tiles.unbind(3), vision.mean, vision.deviation, strict=True)
        pixels = torch.stack([(values / 255 - mean) / deviation for values, mean, deviation in channels], 3)
        return _squares(pixels, vision.patch_size).permute(0, 3, 1, 2).flatten(1)

    def _batch(self, num_tiles: int) -> Batch:
        def arange(end: int) -> Tensor:
            return torch.arange(end, dtype=torch.int32, device=self._ops.device)

        length = self._patches_per_tile
        patches = arange(num_tiles * length)
        block_tables = arange(num_tiles * blocks_for(length)).view(num_tiles, -1)
        return Batch(
            token_rows=patches // length,
            positions=patches % length,
            query_starts=arange(num_tiles + 1) * length,
            sample_indices=patches,
            token_ids=block_tables,  # never read
            block_tables=block_tables,
        )


def _squares(grids: Tensor, side: int) -> Tensor:
    """Cuts [grids, height, width, channels] into [squares, side, side, channels], row by row."""
    count, height, width, channels = grids.shape
    cut = grids.view(count, height // side, side, width // side, side, channels)
    return cut.transpose(2, 3).reshape(-1, side, side, channels)
