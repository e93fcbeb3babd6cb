"""Sends each waiting sequence to its next stage and replica. A stage that has no replica now is done by another."""

from continuo.configs.engine_settings import EngineSettings
from continuo.configs.model import ModelConfig
from continuo.managers.cluster.balancer import PrefixAwareBalancer
from continuo.managers.cluster.replicas import Replica
from continuo.managers.cluster.requests import RequestTracker, TrackedSequence, sibling_groups
from continuo.managers.cluster.transfers import KVTransfer, TransferTracker
from continuo.managers.messages import Request, Submit
from continuo.managers.scheduler.sequence import full_block_hashes

_ENCODER_CACHE_IMAGES = 256  # about as many as an encoder's cache holds
_SHORT_TURN_BLOCKS = 8  # prefilled by the session's decode worker, since no prefill worker has the last answer


class RequestRouter:
    """Chooses stages, and leaves the choice within a stage to its balancer."""

    def __init__(
        self, tracker: RequestTracker, transfers: TransferTracker, settings: EngineSettings, model_config: ModelConfig
    ) -> None:
        self._tracker = tracker
        self._transfers = transfers
        self._model_config = model_config
        self._has_prefix_caches = settings.enable_prefix_caching and not model_config.needs_whole_prompts
        self.balancer = PrefixAwareBalancer(settings.max_num_seqs, settings.max_sessions)
        self._available: list[Replica] = []
        self._by_name: dict[str, Replica] = {}
        self._encoders: list[Replica] = []
        self._prefill_workers: list[Replica] = []
        self._decoders: list[Replica] = []

    def use(self, available: list[Replica]) -> None:
        """Sets the replicas that take new work."""
        if available == self._available:
            return
        self._available = available
        self._by_name = {replica.name: replica for replica in available}
        self._encoders = [replica for replica in available if replica.stage == "encode"]
        self._prefill_workers = [replica for replica in available if replica.stage == "prefill"]
        self._decoders = [replica for replica in available if replica.stage in ("decode", "worker")]

    def record_turn(self, sequence: TrackedSequence) -> None:
        """Records that a session's finished turn is cached where it ran."""
        if replica := self._by_name.get(sequence.replica):
            self._record(replica, self._hashes(sequence))

    def choose_target(self, transfer: KVTransfer) -> Replica | None:
        """Returns the replica that should import a transfer, if there is one."""
        first = transfer.sequences[0]
        if transfer.source.stage == "encode":
            return self._pick_first_replica(first, self._hashes(first)) if self._can_generate() else None
        return self._choose(self._decoders, transfer.hashes, first.request.session) if self._decoders else None

    def dispatch(self, sequences: list[TrackedSequence], now: float) -> None:
        """Sends these waiting sequences on, with one `Submit` for each replica."""
        if not self._can_generate():
            return
        requests: dict[Replica, list[Request]] = {}
        for siblings in sibling_groups(sequences):
            if placed := self._route(siblings, now):
                replica, request = placed
                requests.setdefault(replica, []).append(request)
        for replica, batch in requests.items():
            replica.send(Submit(batch))

    def _can_generate(self) -> bool:
        return bool(self._prefill_workers or self._decoders)

    def _route(self, siblings: list[TrackedSequence], now: float) -> tuple[Replica, Request] | None:
        """Returns a replica and the request to submit there, unless the sequences must wait for a transfer first."""
        first = siblings[0]
        is_from_transfer = first.next_replica is not None
        if self._encoders and first.request.extras.images and not is_from_transfer:
            images = self._images(first.request)
            self._transfers.begin_encode(siblings, self._choose(self._encoders, list(images), ""), images)
            return None
        replica = self._by_name.get(first.next_replica or "")
        if replica and replica in self._decoders:
            return replica, self._tracker.place(siblings, replica.name, now)
        hashes = self._hashes(first)
        replica = replica or self._pick_first_replica(first, hashes)
        if not is_from_transfer and self._transfers.queue_behind_import(siblings, replica):
            return None
        is_prefill_only = replica.stage == "prefill" and self._can_decode_elsewhere(first)
        if is_prefill_only:
            self._transfers.begin_prefill(siblings, replica, hashes, self._images(first.request))
        return replica, self._tracker.place(siblings, replica.name, now, is_prefill_only)

    def _pick_first_replica(self, sequence: TrackedSequence, hashes: list[bytes]) -> Replica:
        """Returns the replica that should compute a sequence's prompt."""
        session = sequence.request.session
        if not self._decoders or (self._prefill_workers and self._model_config.pooling):
            return self._choose(self._prefill_workers + self._decoders, hashes, session)
        if self._prefill_workers:
            # Where a decode worker has every full block, there is nothing to send it and little left to compute.
            num_cached = self.balancer.match(self._peek(self._decoders, hashes, session).name, hashes)
            max_uncached = _SHORT_TURN_BLOCKS if session and num_cached else 0
            scores_prompt = sequence.request.sampling.prompt_logprobs is not None and not sequence.token_ids
            if scores_prompt or len(hashes) - num_cached > max_uncached:
                return self._choose(self._prefill_workers, hashes, session)
        return self._choose(self._decoders, hashes, session)

    def _peek(self, candidates: list[Replica], hashes: list[bytes], session: str) -> Replica:
        """Returns the balancer's choice, without recording that the blocks are sent there."""
        loads = {
            replica.name: len(self._tracker.on_replica(replica.name)) + self._transfers.num_inbound[replica.name]
            for replica in candidates
        }
        return self._by_name[self.balancer.choose(candidates[0].stage, loads, hashes, session)]

    def _choose(self, candidates: list[Replica], hashes: list[bytes], session: str) -> Replica:
        replica = self._peek(candidates, hashes, session)
        self._record(replica, hashes)
        return replica

    def _record(self, replica: Replica, hashes: list[bytes]) -> None:
        if replica.stage == "encode":
            self.balancer.record(replica.name, hashes, _ENCODER_CACHE_IMAGES)
        else:
            self.balancer.record(replica.name, hashes if self._has_prefix_caches else [], replica.num_blocks)

    def _can_decode_elsewhere(self, sequence: TrackedSequence) -> bool:
        return bool(self._decoders) and sequence.request.sampling.max_tokens > len(sequence.token_ids) + 1

    def _hashes(self, sequence: TrackedSequence) -> list[bytes]:
        """Returns a sequence's block hashes, or none if there is no choice of replica to use them for."""
        if len(self._prefill_workers) + len(self._decoders) <= 1:
            return []
        return full_block_hashes(sequence.request, sequence.choice(), self._model_config.short_length)

    def _images(self, request: Request) -> dict[bytes, int]:
        """Returns the key of each of a request's images, with its number of tokens."""
        vision = self._model_config.vision
        if vision is None:
            return {}
        prompt = request.prompt_token_ids
        return {image.key: prompt[image.start : image.end].count(vision.token_id) for image in request.extras.images}
