"""Runs a translated request on its model, for the server and for the batch runner."""

import asyncio
from collections.abc import AsyncIterator

import msgspec

from continuo.configs.errors import InvalidRequestError
from continuo.configs.limits import MAX_WHOLE_LOGPROBS
from continuo.entrypoints.protocols import sse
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
        self.generation = service.backend.generate(
            translation.prompts, translation.params_by_prompt(), translation.session_id
        )

    async def start(self) -> None:
        """Submits the request. A refusal is raised here, before anything has gone out."""
        translation = self._translation
        generation = self.generation
        self._names = translation.service.request_names.claim(self._owner, generation, translation.rids)
        await generation.start(translation.streams)
        self._num_prompt_logprobs = generation.totals.logprobs_to_come
        _check_size(self._num_prompt_logprobs, "prompt_logprobs", "score fewer prompts at once")
        translation.begin(generation.request_id, generation.totals)

    def close(self) -> None:
        self.generation.abort()
        self._translation.service.request_names.release(self._owner, self._names)
        self._names = []

    async def whole(self) -> bytes:
        """Waits for the end, and returns the reply as JSON."""
        while deltas := await self.generation.next_deltas():
            _check_size(self.generation.totals.num_logprobs, "logprobs", "stream it")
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

    def _is_whole_large(self) -> bool:
        totals = self.generation.totals
        if any(output.routed_experts is not None for output in totals.outputs):
            return True
        entries = self._num_prompt_logprobs + totals.num_logprobs + totals.num_outputs
        entries += sum(map(len, totals.vectors.values())) // _VECTOR_BYTES_PER_ENTRY
        return entries > _MAX_ENTRIES_ON_LOOP

    def _encode_whole(self) -> bytes:
        return msgspec.json.encode(self._translation.whole())

    def _are_large(self, deltas: list[Delta]) -> bool:
        if self._num_prompt_logprobs > _MAX_ENTRIES_ON_LOOP and any(delta.prompt_logprobs for delta in deltas):
            return True
        return any(delta.routed_experts is not None for delta in deltas)

    def _frame_deltas(self, deltas: list[Delta]) -> bytes:
        return self._frame(self._translation.events(deltas))

    def _frame(self, events: list[Json]) -> bytes:
        if self._translation.names_events:
            return b"".join(sse.frame(event, event["type"]) for event in events)
        return b"".join(map(sse.frame, events))


def _check_size(num_logprobs: int, param: str, advice: str) -> None:
    if num_logprobs > MAX_WHOLE_LOGPROBS:
        message = f"this reply would hold more than {MAX_WHOLE_LOGPROBS} logprobs; {advice}, or ask for less"
        raise InvalidRequestError(message, param)
