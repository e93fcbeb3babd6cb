"""What a checkpoint's generation config asks of a request, beyond default values for its parameters."""

import sys
from collections.abc import Mapping
from typing import Any

from continuo.managers.sampling_params import PARAM_NAMES
from continuo.managers.token_rules import TokenRules

_NO_RULES = TokenRules()


class ModelDefaults:
    """A checkpoint's default parameters, logit biases and token rules."""

    def __init__(self, stated: Mapping[str, Any]) -> None:
        """`stated` is a description's `sampling_defaults`."""
        self.params = {name: value for name, value in stated.items() if name in PARAM_NAMES}
        self.biases: dict[int, float] = {word[0]: bias for word, bias in stated.get("sequence_bias", ())}
        self.max_tokens_limit = int(stated.get("max_tokens_limit", sys.maxsize))  # from --override-generation-config
        self._stated = stated
        words = [tuple(word) for word in stated.get("bad_words_ids", ())]
        self._suppressed = (*stated.get("suppress_tokens", ()), *(word[0] for word in words if len(word) == 1))
        self._bad_words = tuple(word for word in words if len(word) > 1)

    def min_tokens(self, prompt_length: int) -> int:
        """Returns the fewest tokens to generate. transformers' `min_length` counts the prompt too."""
        least: int = self._stated.get("min_new_tokens", self._stated.get("min_length", 0) - prompt_length)
        return max(least, 0)

    def rules(self, prompt_length: int, max_tokens: int, ignores_eos: bool) -> TokenRules | None:
        """Returns the token rules for one request, or None if there are none."""
        stated = self._stated
        forced_at = []
        suppressed_at = []
        first_free = prompt_length  # the length at which the model first chooses a token
        if prompt_length == 1 and "forced_bos_token_id" in stated:
            forced_at.append((1, (stated["forced_bos_token_id"],)))
            first_free = 2
        if "forced_eos_token_id" in stated and not ignores_eos:
            forced_at.append((prompt_length + max_tokens - 1, tuple(stated["forced_eos_token_id"])))
        if "begin_suppress_tokens" in stated:
            suppressed_at.append((first_free, tuple(stated["begin_suppress_tokens"])))
        rules = TokenRules(
            suppressed=self._suppressed,
            suppressed_at=tuple(suppressed_at),
            forced_at=tuple(forced_at),
            bad_words=self._bad_words,
            no_repeat_ngram_size=stated.get("no_repeat_ngram_size", 0),
        )
        return None if rules == _NO_RULES else rules
