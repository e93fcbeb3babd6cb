"""Numbers as people type them."""

import re
from fractions import Fraction
from typing import Any

import msgspec

from continuo.configs.errors import BadInputError

_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[.,'\u2019\s]\d{3})+")
_WITH_DECIMALS = re.compile(r"(\d+)[.,](\d{3})")
_WITH_SUFFIX = re.compile(r"(\d{1,15}(?:\.\d{1,15})?)([kmgKMG])")
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def without_suffix(text: str) -> str:
    """Spells out a whole number such as 32k or 1.5M. As in vLLM, k is 1,000 and K is 1,024."""
    parts = _WITH_SUFFIX.fullmatch(text)
    if not parts:
        return text
    number = Fraction(parts[1]) * _MULTIPLES[parts[2]]
    return str(number) if number.denominator == 1 else text


def refuse_grouped_digits(name: str, value: Any, kind: Any) -> None:
    """Raises a `ValueError` for text such as 32.000, if the number that it is in much of the world would fit `kind`."""
    if not isinstance(value, str) or not _GROUPED.fullmatch(text := value.strip()):
        return
    whole = int(re.sub(r"\D", "", text))
    if not _fits(whole, kind):
        return
    if parts := _WITH_DECIMALS.fullmatch(text):
        small = f"{parts[1]}.{parts[2]}".rstrip("0").removesuffix(".")
        advice = f"write {whole}"
        if _fits(small, kind):
            advice += f" or {small}0" if small == text.replace(",", ".") else f" or {small}"
        raise BadInputError(f"{name} is ambiguous: {text} could mean {whole} or {small}; {advice}")
    raise BadInputError(f"{name} cannot be {value!r}: write it with no separator, as {whole}")


def _fits(number: int | str, kind: Any) -> bool:
    try:
        msgspec.convert(number, kind, strict=False)
    except msgspec.ValidationError:
        return False
    return True
