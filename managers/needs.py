"""The I/O that the tokenizer manager asks its caller for.

A method that may need I/O is a generator of type `Steps[T]`. It yields one need at a time, is sent the answer, and
returns a `T`. An answer can therefore end the work early: once a prompt is too long, no further image is asked for.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class CheckGrammar(NamedTuple):
    """Asks for a grammar to be compiled. The answer is why the grammar does not compile, or "" if it does."""

    grammar: str


class ReadImage(NamedTuple):
    """Asks for an image. The answer is an `ImageFile`, or a string that says why the image cannot be used."""

    source: Any  # a URL or a PIL image, unchecked


class ReadClock(NamedTuple):
    """Asks for a monotonic time in seconds, which bounds a long search."""


class ImageFile(NamedTuple):
    data: bytes
    width: int
    height: int


Need = CheckGrammar | ReadImage | ReadClock
Steps = Generator[Need, Any, T]
