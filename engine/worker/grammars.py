"""Compiles grammars with llguidance, and computes their masks."""

import functools
import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from continuo.configs.model import ModelDescription

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

    from continuo.managers.structured.masker import Bits

CACHED_GRAMMARS = 128
_MASKS_FOR_THREADS = 32  # fewer are done before a thread would wake


class GrammarCompiler:
    """llguidance is imported, and its view of the tokenizer is built, when the first grammar comes."""

    def __init__(self, model: ModelDescription, threads: int = 1) -> None:
        self._model, self._threads = model, threads
        self._building = threading.Lock()
        self._compilers = ThreadPoolExecutor(2, "continuo-grammar")  # a burst must leave the model some cores
        self.compile = functools.lru_cache(CACHED_GRAMMARS)(self._start_compiling)

    def fill_masks(self, matchers: list[tuple["LLMatcher", int]], bits: "Bits") -> None:
        from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

        if len(matchers) >= _MASKS_FOR_THREADS and self._threads > 1:
            return fill_next_token_bitmask_par(self._executor, matchers, bits)
        for matcher, row in matchers:
            fill_next_token_bitmask(matcher, bits, row)

    def new_matcher(self, grammar: str) -> "LLMatcher":
        """A bad grammar gives a `ValueError`."""
        from llguidance import LLMatcher, LLParserLimits

        with self._building:
            tokenizer = self._tokenizer
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        trial = matcher.deep_copy()
        trial.compute_bitmask()  # some faults show only now
        if trial.is_error():
            cause = trial.get_error().partition("<backtrace")[0].partition("<non-verbose")[0].strip()[:500]
            raise ValueError(cause.replace("NoExtensionBias", "no text fits it"))
        return matcher

    def _start_compiling(self, grammar: str) -> "Future[LLMatcher]":
        """The matcher is shared, so copy it."""
        return self._compilers.submit(self.new_matcher, grammar)

    @functools.cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        spec = self._model.tokenizer
        assert spec is not None
        eos = [token_id for token_id in self._model.eos_token_ids if token_id < spec.size]
        return LLTokenizer(_with_unspellable_specials(spec.serialized), self._model.num_token_ids, eos)

    @functools.cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(self._threads, 32))


def _with_unspellable_specials(serialized: str) -> str:
    """llguidance tokenises text that a grammar forces, and would turn a special token's text in it into that token."""
    tokenizer, names = json.loads(serialized), {}
    for token in tokenizer["added_tokens"]:
        if token["special"] or (token["content"].startswith("<") and token["content"].endswith(">")):
            names[token["content"]] = f"<\uffff{token['id']}>"
            token["content"] = names[token["content"]]
    model = tokenizer["model"]
    made = {"".join(pair.split(" ") if isinstance(pair, str) else pair) for pair in model.get("merges", ())}
    if not made.isdisjoint(names):  # then the vocabulary needs its own name for one
        return serialized
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(text, text): token_id for text, token_id in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(text, text), score] for text, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    return json.dumps(tokenizer)
