"""Builds the prompt with which a code model fills in the text between a prefix and a suffix."""

from collections.abc import Callable
from typing import NamedTuple

from continuo.configs.errors import InvalidRequestError

# Each layout has the tokens that come before the first part, between the parts, and after the second.
_PREFIX_FIRST = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
)
_SUFFIX_FIRST = (("[SUFFIX]", "[PREFIX]", ""),)  # Codestral
# A model ends the middle as it ends a file, which a chat model's EOS ids may leave out.
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<file_sep>", "<|file_separator|>")


class InfillFormat(NamedTuple):
    markers: tuple[str, str, str]
    stop_token_ids: list[int]

    def prompt(self, prefix: str, suffix: str) -> str:
        first, second = (suffix, prefix) if self.markers in _SUFFIX_FIRST else (prefix, suffix)
        begin, between, end = self.markers
        return f"{begin}{first}{between}{second}{end}"


def infill_format(token_id: Callable[[str], int | None]) -> InfillFormat:
    """Returns the layout whose tokens a vocabulary has, or refuses the request."""
    for markers in (*_PREFIX_FIRST, *_SUFFIX_FIRST):
        tokens = [marker for marker in markers if marker]
        if None not in map(token_id, tokens):
            ends = map(token_id, (*tokens, *_ENDS))
            return InfillFormat(markers, [end for end in ends if end is not None])
    message = "suffix is not supported: this model's tokenizer has no known tokens for filling in the middle"
    raise InvalidRequestError(message, "suffix", "unsupported_parameter")
