"""MPNet's bias of attention scores by the distance between a query and a key."""

import math

import torch
from torch import Tensor

from continuo.engine.models.families.bert import NUM_POSITION_BUCKETS
from continuo.engine.models.loader import Loader

_REACH = 128  # all greater distances are in the last bucket


def load_relative_bias(loader: Loader, num_heads: int) -> Tensor | None:
    """Returns this rank's `AttentionExtras.relative_bias`, if the model has one.

    Keys after the query have the second half of the buckets. In each half, the first buckets hold one distance each,
    and the rest grow geometrically.
    """
    num_stored = loader.model_config.num_position_buckets
    if not num_stored:
        return None
    table = loader.read("encoder.relative_attention_bias.weight", num_stored, num_heads)
    half = NUM_POSITION_BUCKETS // 2
    num_exact = half // 2
    ahead = torch.arange(-_REACH, _REACH + 1)
    distances = ahead.abs()
    growth = torch.log(distances.clamp(min=num_exact) / num_exact) / math.log(_REACH / num_exact)
    far = (num_exact + (growth * (half - num_exact)).long()).clamp(max=half - 1)
    buckets = torch.where(distances < num_exact, distances, far) + half * (ahead > 0)
    return loader.ops.pack_vector(table[buckets].T[loader.tp.heads(num_heads)])
