"""How each byte-level BPE tokenizer splits a text, by the name in `tokenizer.ggml.pre`.

The file has only that name. The patterns are those of the source models' tokenizer.json.
"""

from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    ignores_merges: bool = False  # a piece that is a token is taken whole
    # These two are for a file that has no key for them.
    is_nfc: bool = False
    adds_bos: bool = False


def _by_letters(number: str, letters: str = r"\p{L}") -> tuple[str]:
    """GPT-4's pattern."""
    return (rf"{_CONTRACTION}|{_BEFORE_WORD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    """GPT-4o's pattern, in which a capital begins a new word."""
    words = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{ending}|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_LLAMA3 = _by_letters(_THREE_DIGITS)
_GPT_4O = _by_case(_THREE_DIGITS, f"{_CONTRACTION}?")
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)

PRE_TOKENIZERS = {
    **dict.fromkeys(["gpt-2", "phi-2", "granite-docling"], PreTokenizer((_GPT2,))),
    **dict.fromkeys(["smollm", "starcoder", "refact"], PreTokenizer((_DIGIT, _GPT2))),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3", "lfm2"], PreTokenizer(_LLAMA3, ignores_merges=True, adds_bos=True)
    ),
    **dict.fromkeys(["smaug-bpe", "glm4"], PreTokenizer(_LLAMA3, ignores_merges=True)),
    "dbrx": PreTokenizer(_LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], PreTokenizer(_by_letters(_DIGIT), is_nfc=True)),
    "qwen35": PreTokenizer(_by_letters(_DIGIT, r"\p{L}\p{M}"), is_nfc=True),
    **dict.fromkeys(["tekken", "pixtral"], PreTokenizer(_by_case(_DIGIT), ignores_merges=True, adds_bos=True)),
    "gpt-4o": PreTokenizer(_GPT_4O, ignores_merges=True),
    "minimax-m2": PreTokenizer(_GPT_4O, is_nfc=True),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
}
