"""Runs a translated request on its model, for the server and for the batch runner."""

import asyncio
from collections.abc import AsyncIterator, Sequence

import msgspec

from continuo.configs.errors import InvalidRequestError
from continuo.configs.limits import MAX_WHOLE_LOGPROBS
from continuo.entrypoints.protocols import sse
from continuo.entrypoints.protocols.backend import Totals
from continuo.entrypoints.protocols.bodies import Json
from continuo.entrypoints.protocols.errors import EXPECTED_ERRORS
from continuo.entrypoints.protocols.translation import Translation
from continuo.managers.outputs import Delta

_MAX_ENTRIES_ON_LOOP = 1000  # a reply with more logprobs or outputs is encoded on a thread
_VECTOR_BYTES_PER_ENTRY = 256


class Reply:
    """One request's reply. Call `start`, then `whole` or `frames`, and `close` whatever happens."""

    def __init__(self, translation: Translation, owner: bytes = b"") -> None:
        """`owner` identifies the client, whose sessions and request names no other client can reach."""
        service = translation.service
        if translation.session_id is not None:
            service.session_owners.check(owner, translation.session_id)
        self._translation = translation
        self._owner = owner
        self._names: list[str] = []
        self._num_prompt_logprobs = 0
        self._num_raw_values = 0  # the most that the outputs can hold
        self.generation = service.backend.generate(
            translation.prompts, translation.params_by_prompt(), translation.session_id
        )

    async def start(self) -> None:
        """Submits the request. A refusal is raised here, before anything has gone out."""
        translation = self._translation
        generation = self.generation
        self._names = translation.service.request_names.claim(self._owner, generation, translation.rids)
        generation.check_totals = self._check_totals
        try:
            await generation.start(translation.streams)
        finally:
            generation.check_totals = None  # or the reply would outlive its request, in a cycle
        translation.begin(generation.request_id, generation.totals)

    def close(self) -> None:
        self.generation.abort()
        self._translation.service.request_names.release(self._owner, self._names)
        self._names = []

    async def whole(self) -> bytes:
        """Waits for the end, and returns the reply as JSON."""
        while deltas := await self.generation.next_deltas():
            _check_size(self.generation.totals.num_logprobs + self._num_raw_values, "logprobs", "stream it")
            self._translation.absorb(deltas)
        if self._is_whole_large():
            return await asyncio.to_thread(self._encode_whole)
        return self._encode_whole()

    async def frames(self) -> AsyncIterator[bytes]:
        """Yields server-sent events, as many at a time as have come."""
        translation = self._translation
        yield self._frame(translation.opening())
        try:
            while deltas := await self.generation.next_deltas():
                if self._are_large(deltas):
                    yield await asyncio.to_thread(self._frame_deltas, deltas)
                else:
                    yield self._frame_deltas(deltas)
            last_events = translation.closing()
        except EXPECTED_ERRORS as error:
            last_events = translation.failure(error)
        stream_end = b"" if translation.names_events else sse.DONE
        yield self._frame(last_events) + stream_end

    def _check_totals(self, totals: Totals) -> None:
        """Refuses a reply that is known to be too large, before the model does any work for it."""
        translation = self._translation
        self._num_prompt_logprobs = totals.logprobs_to_come
        if not translation.streams or translation.holds_raw_outputs:
            self._num_raw_values = totals.raw_sizes.of_outputs
        if totals.raw_sizes.names:
            _check_raw_size(self._num_prompt_logprobs, self._num_raw_values, totals.raw_sizes.names)
        _check_size(self._num_prompt_logprobs, "prompt_logprobs", "score fewer prompts at once")

    def _is_whole_large(self) -> bool:
        totals = self.generation.totals
        if totals.raw_sizes.names or any(output.routed_experts is not None for output in totals.outputs):
            return True
        entries = self._num_prompt_logprobs + totals.num_logprobs + totals.num_outputs
        entries += sum(map(len, totals.vectors.values())) // _VECTOR_BYTES_PER_ENTRY
        return entries > _MAX_ENTRIES_ON_LOOP

    def _encode_whole(self) -> bytes:
        return msgspec.json.encode(self._translation.whole())

    def _are_large(self, deltas: list[Delta]) -> bool:
        if self._num_prompt_logprobs > _MAX_ENTRIES_ON_LOOP and any(delta.prompt_logprobs for delta in deltas):
            return True
        return bool(self.generation.totals.raw_sizes.names) or any(delta.routed_experts is not None for delta in deltas)

    def _frame_deltas(self, deltas: list[Delta]) -> bytes:
        return self._frame(self._translation.events(deltas))

    def _frame(self, events: list[Json]) -> bytes:
        if self._translation.names_events:
            return b"".join(sse.frame(event, event["type"]) for event in events)
        return b"".join(map(sse.frame, events))


def _check_raw_size(for_prompts: int, for_outputs: int, names: Sequence[str]) -> None:
    if for_prompts + for_outputs <= MAX_WHOLE_LOGPROBS:
        return
    params = [f"return_{name}" for name in names]
    advice = "lower max_tokens or n, or stream a chat or text completion"
    if for_prompts > MAX_WHOLE_LOGPROBS:
        advice = 'send fewer or shorter prompts, lower n, or ask for "output" or "last"'
    size = f"{for_prompts + for_outputs} values, and the limit is {MAX_WHOLE_LOGPROBS}"
    raise InvalidRequestError(f"with {' and '.join(params)} this reply could hold {size}; {advice}", params[0])


def _check_size(num_logprobs: int, param: str, advice: str) -> None:
    if num_logprobs > MAX_WHOLE_LOGPROBS:
        message = f"this reply would hold more than {MAX_WHOLE_LOGPROBS} logprobs; {advice}, or ask for less"
        raise InvalidRequestError(message, param)
