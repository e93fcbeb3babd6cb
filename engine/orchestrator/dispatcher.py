"""Sends each waiting sequence to its next stage. A stage that has no worker at the moment is done by another."""

import secrets
from collections import defaultdict

from msgspec.structs import replace

from continuo.configs.model import ModelConfig
from continuo.configs.settings import EngineSettings
from continuo.engine.orchestrator.crew import Crew
from continuo.engine.orchestrator.handovers import Handover, Handovers
from continuo.engine.orchestrator.ledger import Entry, Ledger, sibling_groups
from continuo.engine.orchestrator.placement import Placement
from continuo.managers.messages import Abort, Request, Submit
from continuo.managers.scheduler.lending import hashes_of

_ENCODED_IMAGES = 256  # about as many as an encoder's cache holds
_SHORT_TURN_BLOCKS = 8  # read by the session's decoder, since no reader has the last answer


class Dispatcher:
    def __init__(self, ledger: Ledger, settings: EngineSettings, shape: ModelConfig, isolates: bool) -> None:
        """With `isolates`, the workers cache blocks only so as to hand them over, and no two requests share any."""
        self._ledger, self._shape, self._isolates = ledger, shape, isolates
        self._has_caches = settings.enable_prefix_caching and not shape.needs_whole_prompts
        self.placement = Placement(settings.max_num_seqs, settings.max_sessions)
        self.handovers = Handovers(ledger, self._target_for)
        self._open: dict[str, Crew] = {}  # those that take new work
        self._encoders: list[Crew] = []
        self._readers: list[Crew] = []
        self._decoders: list[Crew] = []
        ledger.on_turn_end = self._note_turn

    @property
    def can_serve(self) -> bool:
        return bool(self._readers or self._decoders)

    def use(self, crews: list[Crew]) -> None:
        self._open = {crew.name: crew for crew in crews}
        self._encoders = [crew for crew in crews if crew.stage == "encode"]
        self._readers = [crew for crew in crews if crew.stage == "prefill"]
        self._decoders = [crew for crew in crews if crew.stage in ("decode", "worker")]

    def dispatch(self, crews: dict[str, Crew], entries: list[Entry]) -> None:
        for name, sequence_ids in self._ledger.take_aborts().items():
            if name in crews:
                crews[name].send(Abort(sequence_ids))
        requests: defaultdict[Crew, list[Request]] = defaultdict(list)
        for siblings in sibling_groups(entries) if self.can_serve else ():
            if placed := self._route(siblings):
                requests[placed[0]].append(placed[1])
        for crew, own in requests.items():
            crew.send(Submit(own))
        self.handovers.send_releases()

    def _route(self, siblings: list[Entry]) -> tuple[Crew, Request] | None:
        ledger, first = self._ledger, siblings[0]
        if self._isolates and not first.epoch and first.bound_for is None:
            request = replace(first.request, cache_salt=secrets.token_hex(16))
            for entry in siblings:
                entry.request = request
        if self._encoders and first.request.extras.images and first.bound_for is None:
            images = self._images(first.request)
            self.handovers.encode(siblings, self._choose(self._encoders, list(images), ""), images)
            return None
        crew = self._open.get(first.bound_for or "")
        if crew and crew in self._decoders:
            return crew, ledger.place(siblings, crew.name)
        hashes = self._hashes(first)
        crew = crew or self._first_stop(first, hashes)
        if first.bound_for is None and self.handovers.queue_behind(siblings, crew):
            return None
        hands_over = crew in self._readers and self._may_hand_over(first)
        if hands_over:
            self.handovers.read(siblings, crew, hashes, self._images(first.request))
        return crew, ledger.place(siblings, crew.name, hands_over)

    def _first_stop(self, entry: Entry, hashes: list[bytes]) -> Crew:
        session = entry.request.session
        if not self._decoders or (self._readers and self._shape.pooling):
            return self._choose(self._readers + self._decoders, hashes, session)
        if self._readers:
            # Where a decoder has every full block there is nothing to send it, and little left to read.
            cached = self.placement.match(self._peek(self._decoders, hashes, session).name, hashes)
            is_scored = entry.request.sampling.prompt_logprobs is not None and not entry.token_ids
            if is_scored or len(hashes) - cached > (_SHORT_TURN_BLOCKS if session and cached else 0):
                return self._choose(self._readers, hashes, session)
        return self._choose(self._decoders, hashes, session)

    def _target_for(self, handover: Handover) -> Crew | None:
        entry = handover.entries[0]
        if handover.source.stage == "encode":
            return self._first_stop(entry, self._hashes(entry)) if self.can_serve else None
        return self._choose(self._decoders, handover.hashes, entry.request.session) if self._decoders else None

    def _peek(self, crews: list[Crew], hashes: list[bytes], session: str) -> Crew:
        loads = {own.name: len(self._ledger.placed_at[own.name]) + self.handovers.inbound[own.name] for own in crews}
        return self._open[self.placement.choose(crews[0].stage, loads, hashes, session)]

    def _choose(self, crews: list[Crew], hashes: list[bytes], session: str) -> Crew:
        self._note(crew := self._peek(crews, hashes, session), hashes)
        return crew

    def _note_turn(self, entry: Entry) -> None:
        if crew := self._open.get(entry.place):
            self._note(crew, self._hashes(entry))

    def _note(self, crew: Crew, hashes: list[bytes]) -> None:
        capacity = _ENCODED_IMAGES if crew.stage == "encode" else crew.num_blocks
        self.placement.note(crew.name, hashes if self._has_caches or crew.stage == "encode" else [], capacity)

    def _may_hand_over(self, entry: Entry) -> bool:
        return bool(self._decoders) and entry.request.sampling.max_tokens > len(entry.token_ids) + 1

    def _hashes(self, entry: Entry) -> list[bytes]:
        if len(self._readers) + len(self._decoders) <= 1:
            return []
        return hashes_of(entry.request, entry.choice(), self._shape.rope.short_length)

    def _images(self, request: Request) -> dict[bytes, int]:
        ids, vision = request.prompt_token_ids, self._shape.vision
        return {own.key: ids[own.start : own.end].count(vision.token_id) for own in request.extras.images if vision}
