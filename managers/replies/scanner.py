"""Reads text that is still arriving.

Each method is a generator, which yields whenever it cannot decide without more text. So no decision depends on where
the text was cut into pieces.
"""

import functools
import re
from collections.abc import Generator, Sequence
from typing import TypeVar

from continuo.managers.replies.patterns import ANY, ID, KEY, NAME, PLACEHOLDERS, visible_atoms

T = TypeVar("T")
Waiting = Generator[None, None, T]  # it yields until there is enough text, and then returns a `T`
Found = dict[str, str]  # the text of each placeholder

LONGEST_PLACEHOLDER = 256
_SPACES = re.compile(r"[ \t\r\n]*")
_NAME_RUN = re.compile(r"[\w.:/-]*")
BARE_KEY_RUN = re.compile(r"[\w$@.-]*")
_ID_RUN = re.compile(r"[\w-]*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.has_ended = False
        self.is_cut = False  # it ended before the model did, as at `max_tokens`
        self.ran_out = False  # set when something is not found only because the text has ended
        self._num_dropped = 0

    @property
    def offset(self) -> int:
        """The position in the whole text, of which `text` may be only the end."""
        return self._num_dropped + self.at

    def drop_read_text(self) -> None:
        """Frees what has been read. Positions from before this call no longer hold."""
        self._num_dropped += self.at
        self.text = self.text[self.at :]
        self.at = 0

    def peek(self) -> Waiting[str]:
        """Returns the next character, or "" at the end."""
        while self.at == len(self.text) and not self.has_ended:
            yield
        self.ran_out |= self.at == len(self.text)
        return self.text[self.at : self.at + 1]

    def advance(self, count: int = 1) -> str:
        """Reads characters that are known to be there."""
        self.at += count
        return self.text[self.at - count : self.at]

    def sees(self, literal: str) -> Waiting[bool]:
        """Returns whether `literal` comes next."""
        while len(self.text) - self.at < len(literal) and literal.startswith(self.text[self.at :]):
            if self.has_ended:
                self.ran_out = True
                return False
            yield
        return self.text.startswith(literal, self.at)

    def take(self, literal: str) -> Waiting[bool]:
        """Reads `literal` if it comes next."""
        is_next = yield from self.sees(literal)
        self.at += len(literal) if is_next else 0
        return is_next

    def take_available(self, run: re.Pattern[str]) -> str:
        """Reads as much of a run of characters as has arrived."""
        found = run.match(self.text, self.at)
        assert found
        return self.advance(len(found[0]))

    def take_run(self, run: re.Pattern[str]) -> Waiting[str]:
        """Reads a whole run of characters, for a pattern such as `[a-z]*`."""
        start = self.at
        self.take_available(run)
        while self.at == len(self.text) and (yield from self.peek()):
            self.take_available(run)
        return self.text[start : self.at]

    def take_spaces(self) -> Waiting[str]:
        return self.take_run(_SPACES)

    def is_at_end(self) -> Waiting[bool]:
        """Returns whether only white space is left. It reads nothing."""
        start = self.at
        yield from self.take_spaces()
        has_more = yield from self.peek()
        self.at = start
        return not has_more

    def match(self, pattern: str, known: Found | None = None) -> Waiting[Found | None]:
        """Reads a whole pattern, or nothing. A placeholder that is `known`, or that recurs, must have that text."""
        start = self.at
        found = dict(known or {})
        wanted = visible_atoms(pattern)
        if (yield from self._match_atoms(wanted, found)) == len(wanted):
            return found
        self.at = start
        return None

    def sees_match(self, pattern: str, known: Found | None = None) -> Waiting[bool]:
        """Returns whether a whole pattern comes next. It reads nothing."""
        start = self.at
        is_next = (yield from self.match(pattern, known)) is not None
        self.at = start
        return is_next

    def match_start(self, pattern: str, known: Found | None = None) -> Waiting[int]:
        """Reads as much of a pattern as comes next, and returns the number of its atoms."""
        return self._match_atoms(visible_atoms(pattern), dict(known or {}))

    def skip_to(self, literal: str) -> Waiting[bool]:
        """Reads up to `literal`, and returns whether that came soon and on this line."""
        for _ in range(LONGEST_PLACEHOLDER):
            if (yield from self.sees(literal)):
                return True
            if (yield from self.peek()) in ("", "\n"):
                break
            self.at += 1
        return False

    def _match_atoms(self, wanted: Sequence[str], found: Found) -> Waiting[int]:
        for index, atom in enumerate(wanted):
            start = self.at
            yield from self.take_spaces()
            if atom == ANY:
                is_there = yield from self.skip_to(wanted[index + 1])
            elif atom in PLACEHOLDERS and (atom == ID or atom not in found):
                following = wanted[index + 1][0] if index + 1 < len(wanted) else ""
                found[atom] = yield from self._take_placeholder(atom, following)
                is_there = bool(found[atom])
            else:
                is_there = yield from self.take(found.get(atom, atom))
            if not is_there:
                self.at = start
                return index
        return len(wanted)

    def _take_placeholder(self, placeholder: str, following: str) -> Waiting[str]:
        """`following` is the character that the pattern has after the placeholder."""
        start = self.at
        run = key_characters(following) if placeholder == KEY else _NAME_RUN if placeholder == NAME else _ID_RUN
        while self.at - start <= LONGEST_PLACEHOLDER and run.fullmatch((yield from self.peek()) or "\n"):
            self.at += 1
        text = self.text[start : self.at]
        if len(text) > LONGEST_PLACEHOLDER:
            return ""
        if following and not following.isalnum() and following in text:  # as in `functions.name:0`
            text = text[: text.rindex(following)]
            self.at = start + len(text)
        return text.rstrip()


@functools.lru_cache(64)
def key_characters(following: str) -> re.Pattern[str]:
    """Returns the pattern of a key that ends at the character `following`."""
    if following in ("=", ":"):  # with no markup around it, it must look like a name
        return BARE_KEY_RUN
    return re.compile(rf'[^\n<>"{re.escape(following)}]*')


@functools.lru_cache(256)
def run_without(characters: str) -> re.Pattern[str]:
    """Returns the pattern of a run of any other characters."""
    return re.compile(f"[^{re.escape(characters)}]*" if characters else "(?s:.*)")
