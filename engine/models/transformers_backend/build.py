"""Chooses how one of transformers' models runs: on our paged cache if it can, or else on a cache of its own."""

import contextlib
import logging
from typing import Any

import torch

from continuo.configs.errors import BadInputError
from continuo.configs.model import ModelConfig
from continuo.engine.models.loader import LoadContext
from continuo.engine.models.model import Model
from continuo.engine.models.transformers_backend.own_cache import OwnCacheTransformersModel, cache_arguments
from continuo.engine.models.transformers_backend.packing import PackedModel
from continuo.engine.models.transformers_backend.paged import PagedTransformersModel
from continuo.engine.models.transformers_backend.trial import MISUSE, trial_tokens

logger = logging.getLogger(__name__)


@torch.no_grad()
def wrap_model(model_config: ModelConfig, context: LoadContext, model: Any) -> Model:
    """Returns a `Model` that runs one of transformers' own, whose modules it changes in place."""
    name = type(model).__name__
    trial = trial_tokens(model_config)

    def exercise(plain: Any) -> None:
        plain(input_ids=trial[:, :2], use_cache=False)
        with contextlib.suppress(*MISUSE):  # the cache has its own trial
            cache = cache_arguments(plain(input_ids=trial[:, :2], use_cache=True))
            plain(input_ids=trial[:, 2:3], use_cache=True, **cache)

    try:
        packed = PackedModel(context, model, exercise)
        trial = trial.to(context.ops.device)
        try:
            paged = PagedTransformersModel(model_config, context.ops, packed, trial)
        except MISUSE as error:
            obstacle = str(error)
        else:
            logger.warning("%s runs through transformers, which is the slower path", name)
            return paged
        own = OwnCacheTransformersModel(model_config, context.ops, packed, trial)
    except MISUSE as error:
        raise BadInputError(f"{name} cannot be run: {error}") from error
    logger.warning(
        "%s runs through transformers, which is the slower path, and one sequence at a time with %s, because %s",
        name,
        "its own cache" if own.uses_cache else "no cache",
        obstacle,
    )
    return own
