"""Turns the failure of a change to the engine into the reply's error."""

import contextlib
import logging
from collections.abc import Awaitable, Iterator

import msgspec

from continuo.configs.errors import EngineError, InvalidRequestError

logger = logging.getLogger(__name__)


async def finish_change(change: Awaitable[object]) -> None:
    with as_invalid_request():
        try:
            await change
        except (ValueError, EngineError) as error:
            logger.warning("a change to the engine failed: %r", str(error))  # with the paths that the reply omits
            raise


@contextlib.contextmanager
def as_invalid_request() -> Iterator[None]:
    """Makes a `ValueError` a 400."""
    try:
        yield
    except InvalidRequestError:
        raise
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidRequestError(str(error)) from None
