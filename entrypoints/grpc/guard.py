"""Wraps every method, a plugin's own too: checks the API key, turns errors into status codes, and logs the call."""

import asyncio
import contextlib
import inspect
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import grpc

from continuo.configs.errors import AuthenticationError
from continuo.entrypoints.grpc.errors import grpc_error
from continuo.entrypoints.hosting.api_key import ApiKey
from continuo.entrypoints.protocols.errors import EXPECTED_ERRORS

logger = logging.getLogger(__name__)

_HEALTH_PREFIX = "/grpc.health.v1.Health/"  # probes have no key


class Guard(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, key: ApiKey | None) -> None:
        self._key = key

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        handler = await continuation(details)
        if handler is None or details.method.startswith(_HEALTH_PREFIX):
            return handler
        request_kind = "stream" if handler.request_streaming else "unary"
        response_kind = "stream" if handler.response_streaming else "unary"
        kind = f"{request_kind}_{response_kind}"
        behaviour = getattr(handler, kind)
        metadata = details.invocation_metadata or ()
        headers = [(name.encode(), value.encode()) for name, value in metadata if isinstance(value, str)]
        if self._key and not self._key.matches(headers):
            behaviour = _refuse
        elif inspect.iscoroutinefunction(behaviour) or inspect.isasyncgenfunction(behaviour):
            behaviour = _wrap_async(behaviour, details.method)
        else:
            behaviour = _wrap_sync(behaviour, details.method, handler.response_streaming)
        new_handler = getattr(grpc, f"{kind}_rpc_method_handler")
        return new_handler(behaviour, handler.request_deserializer, handler.response_serializer)


async def _refuse(request: Any, context: Any) -> None:
    error = AuthenticationError("the API key is missing or wrong; send `authorization: Bearer KEY`")
    await context.abort(*grpc_error(error))


def _wrap_async(behaviour: Any, method: str) -> Callable[[Any, Any], Awaitable[Any]]:
    """Returns a coroutine function that runs an async method, and reports how it ended."""

    async def call(request: Any, context: Any) -> Any:
        started_at = time.monotonic()
        outcome = "OK"
        try:
            if inspect.iscoroutinefunction(behaviour):
                return await behaviour(request, context)
            # The replies are written here, so that a cancellation or a deadline closes the generator at once.
            async with contextlib.aclosing(behaviour(request, context)) as replies:
                async for reply in replies:
                    await context.write(reply)
            return None
        except asyncio.CancelledError:
            outcome = "CANCELLED"
            raise
        except grpc.aio.BaseError:
            outcome = "ended early"
            raise
        except Exception as error:
            code, message = _report(error, method)
            outcome = code.name
            await context.abort(code, message)
        finally:
            _log_call(method, outcome, started_at)

    return call


def _wrap_sync(behaviour: Any, method: str, streams: bool) -> Callable[[Any, Any], Any]:
    """Wraps a plain function, which grpc runs on a thread, and whose exception it would send to the client as it is."""

    @contextlib.contextmanager
    def reporting(context: Any) -> Iterator[None]:
        started_at = time.monotonic()
        outcome = "OK"
        try:
            yield
        except grpc.aio.BaseError:
            outcome = "ended early"
            raise
        except Exception as error:
            code, message = _report(error, method)
            outcome = code.name
            context.abort(code, message)
        finally:
            _log_call(method, outcome, started_at)

    def call(request: Any, context: Any) -> Any:
        with reporting(context):
            return behaviour(request, context)

    def stream(request: Any, context: Any) -> Iterator[Any]:
        with reporting(context):
            yield from behaviour(request, context)

    return stream if streams else call


def _report(error: Exception, method: str) -> tuple[grpc.StatusCode, str]:
    """Returns the status code and the message for the client, and logs an error that is a bug."""
    if not isinstance(error, EXPECTED_ERRORS):
        logger.error("%s failed", method, exc_info=error)
    return grpc_error(error)


def _log_call(method: str, outcome: str, started_at: float) -> None:
    logger.info("gRPC %s: %s in %.2f s", method, outcome, time.monotonic() - started_at)
