"""One choice of one request, as the scheduler sees it."""

from array import array

import numpy as np

from continuo.configs.limits import BLOCK_SIZE
from continuo.managers.messages import Choice, Request, Sampling, TokenLogprobs
from continuo.managers.scheduler.block_pool import block_hash, root_hash
from continuo.managers.scheduler.step import Admission

SortKey = tuple[int, int]  # priority, then arrival; the lowest runs first


class Sequence:
    __slots__ = (
        "_cache_key", "_hashes", "_root", "_short_length", "blocks", "choice_index", "extras", "has_run", "id",
        "max_length", "num_published", "prompt_length", "rank", "release_length", "row", "sampling", "scores",
        "stop_token_ids", "tenancy", "token_ids",
    )  # fmt: skip

    def __init__(self, request: Request, choice: Choice, arrival: int, short_length: int = 0) -> None:
        """`short_length` is LongRoPE's: every key of a sequence changes when it grows longer than that."""
        self.id = choice.sequence_id
        self.choice_index = choice.index
        self.rank: SortKey = (request.priority, arrival)
        self.sampling, self.extras = request.sampling, request.extras
        self.stop_token_ids = frozenset(request.sampling.stop_token_ids)
        self.token_ids = array("i", request.prompt_token_ids)
        self.token_ids.extend(choice.output_token_ids)
        self.prompt_length = len(request.prompt_token_ids)
        self.max_length = self.prompt_length + request.sampling.max_tokens
        # A request's first choice scores its prompt, and delivers that with its first token.
        asks = request.sampling.prompt_logprobs is not None and not (choice.index or choice.output_token_ids)
        self.scores: list[TokenLogprobs] | None = [] if asks and self.prompt_length > 1 else None  # until complete
        self.row: int | None = None  # set while it runs
        self.tenancy = 0  # of that row
        self.blocks: list[int] = []
        self.num_published = 0  # of its blocks
        self.has_run = False
        self._cache_key = f"{request.extras.adapter}:{request.cache_salt}"
        self._short_length = short_length
        self.begin_hashes()

    def begin_hashes(self) -> None:
        """Starts the chain of block hashes for the present length, and sets the length at which that chain ends."""
        is_short = len(self.token_ids) <= self._short_length
        self._root = root_hash(f"short:{self._cache_key}" if is_short else self._cache_key)
        self._hashes: list[bytes] = []
        # At this length it leaves its row: to finish, or to be computed again as a long sequence.
        self.release_length = min(self.max_length, self._short_length + 1) if is_short else self.max_length

    @property
    def num_skippable(self) -> int:
        """The tokens that need no logits, and so may come from the cache."""
        return len(self.token_ids) - 1 if self.scores is None else len(self.scores)

    def admission(self, sampling: Sampling) -> Admission:
        assert self.row is not None
        token_ids = np.array(self.token_ids, np.int32)
        return Admission(self.row, token_ids, self.prompt_length, self.choice_index, sampling, self.extras)

    def block_hashes(self, count: int) -> list[bytes]:
        """At least the first `count`, as far as there are full blocks. The list is the sequence's own."""
        hashes = self._hashes
        digest = hashes[-1] if hashes else self._root
        for start in range(
            len(hashes) * BLOCK_SIZE, min(count * BLOCK_SIZE, len(self.token_ids) + 1 - BLOCK_SIZE), BLOCK_SIZE
        ):
            content = self.token_ids[start : start + BLOCK_SIZE].tobytes()
            for image in self.extras.images:  # all images have the same tokens
                content += image.key * (start <= image.start < start + BLOCK_SIZE)
            digest = block_hash(digest, content)
            hashes.append(digest)
        return hashes
