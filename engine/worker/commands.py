"""Turns the outcome of a worker's command into a result that all its ranks agree on."""

import logging
from collections.abc import Callable

import torch

from continuo.configs.errors import BadInputError, InvalidRequestError
from continuo.engine.worker.rank_group import SINGLE_RANK, RankGroup
from continuo.managers.control_messages import CommandResult

logger = logging.getLogger(__name__)

_SURVIVABLE = (ValueError, OSError, MemoryError, torch.OutOfMemoryError)


def run_command(work: Callable[[], CommandResult | None], ranks: RankGroup = SINGLE_RANK) -> CommandResult:
    """Runs `work` and returns its result. If it fails on any rank, every rank returns the first one's error."""
    result = None
    failure = None
    try:
        result = work()
    except _SURVIVABLE as error:
        text = (str(error) or repr(error)).encode(errors="replace").decode()
        is_bad_input = isinstance(error, BadInputError | InvalidRequestError)
        if isinstance(error, ValueError) and not is_bad_input:
            logger.exception("a worker's command failed")  # a bug, which its message alone would not locate
        failure = (text, is_bad_input)
    for rank_failure in ranks.all_gather_object(failure):
        if rank_failure:
            return CommandResult(*rank_failure)
    return result or CommandResult()
