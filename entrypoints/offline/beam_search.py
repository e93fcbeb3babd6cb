"""Beam search, as one-token requests. The prefix cache keeps each step from computing its beams again."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from continuo.configs.errors import EngineError
from continuo.configs.limits import MAX_LOGPROBS
from continuo.entrypoints.offline.adapters import LoRARequest
from continuo.entrypoints.offline.params import BeamSearchParams
from continuo.entrypoints.sync_engine import Engine
from continuo.managers.outputs import Logprob
from continuo.managers.validation import Fields

_CANDIDATES_PER_BEAM = 2  # times the width, so that enough are left when some of them end


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # the prompt's, and then the generated ones
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)  # the candidates at each generated token
    lora_request: LoRARequest | None = None
    cum_logprob: float = 0.0
    text: str | None = None  # of all the tokens
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first


@dataclass
class Search:
    """One prompt's beams."""

    live: list[BeamSearchSequence]
    params: Mapping[str, Any]  # its adapter and its priority
    ended: list[BeamSearchSequence] = field(default_factory=list)


class BeamSearcher:
    def __init__(self, engine: Engine, params: BeamSearchParams) -> None:
        fields = Fields(vars(params))
        self._engine = engine
        self._width = fields.integer("beam_width", 1, 1, MAX_LOGPROBS // _CANDIDATES_PER_BEAM)
        self._length_penalty = fields.number("length_penalty", 1, -32, 32)
        self._skips_special_tokens = fields.flag("skip_special_tokens", True)
        self._eos_ids: Collection[int] = () if fields.flag("ignore_eos", False) else engine.client.eos_token_ids
        self._max_tokens = fields.integer("max_tokens", 1, 0)
        self._step_params = {
            "max_tokens": 1,
            "temperature": params.temperature,
            "logprobs": _CANDIDATES_PER_BEAM * self._width,
            "ignore_eos": True,
        }

    def run(self, searches: Sequence[Search], on_step: Callable[[], object]) -> list[BeamSearchOutput]:
        """Takes the searches to their ends, all in one batch."""
        for _ in range(self._max_tokens):
            if not any(search.live for search in searches):
                break
            self._step(searches)
            on_step()
        return [self._best_of(search) for search in searches]

    def _step(self, searches: Sequence[Search]) -> None:
        prompts = [beam.tokens for search in searches for beam in search.live]
        params = [{**self._step_params, **search.params} for search in searches for _ in search.live]
        results = iter(self._engine.generate(prompts, params, use_tqdm=False))
        for search in searches:
            extended = []
            for beam in search.live:
                result = next(results)
                if result.finish_reason == "abort":
                    raise EngineError("the beam search was aborted")
                if result.logprobs:
                    extended += self._extensions(beam, result.logprobs[0])
                else:  # it fills the context
                    search.ended.append(beam)
            search.ended += [beam for beam in extended if beam.finish_reason]
            search.live = self._best([beam for beam in extended if not beam.finish_reason])

    def _extensions(self, beam: BeamSearchSequence, candidates: dict[int, Logprob]) -> list[BeamSearchSequence]:
        return [
            BeamSearchSequence(
                tokens=[*beam.tokens, token_id],
                logprobs=[*beam.logprobs, candidates],
                lora_request=beam.lora_request,
                cum_logprob=beam.cum_logprob + candidate.logprob,
                finish_reason="stop" if token_id in self._eos_ids else None,
            )
            for token_id, candidate in candidates.items()
        ]

    def _best(self, beams: list[BeamSearchSequence]) -> list[BeamSearchSequence]:
        def score(beam: BeamSearchSequence) -> float:
            return beam.cum_logprob / math.pow(max(len(beam.logprobs), 1), self._length_penalty)

        return sorted(beams, key=score, reverse=True)[: self._width]

    def _best_of(self, search: Search) -> BeamSearchOutput:
        client = self._engine.client
        beams = self._best(search.ended + search.live)
        for beam in beams:
            beam.finish_reason = beam.finish_reason or "length"
            if client.tokenizer_spec:
                beam.text = client.tokenizer.detokenize(beam.tokens, self._skips_special_tokens)
        return BeamSearchOutput(beams)
