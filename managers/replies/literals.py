"""Reads a value in JSON, in Python's syntax or in a model's own variety of them, and writes it as JSON."""

import json
import re
from collections.abc import Callable

from continuo.configs.limits import MAX_JSON_DEPTH
from continuo.managers.replies.scanner import BARE_KEY_RUN, Scanner, Waiting, run_without

Write = Callable[[str], object]
EndsString = Callable[[], Waiting[bool]]

_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_SCALAR_RUN = re.compile(r"[\w.+-]*")
_HEX_DIGITS = frozenset("0123456789abcdefABCDEF")
_ESCAPES = {'"': '"', "'": "'", "\\": "\\", "/": "/", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_HEX_ESCAPES = {"u": 4, "x": 2, "U": 8}  # the number of digits


class MalformedError(Exception):
    """The text is not what the format describes."""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    """Returns a piece of a JSON string."""
    return quoted(text)[1:-1]


class LiteralReader:
    def __init__(self, scanner: Scanner, marker_quote: str = "") -> None:
        """`marker_quote` is a marker that stands around strings which have no escapes."""
        self._scanner = scanner
        self._marker_quote = marker_quote

    def value(self, write: Write, ends_string: EndsString | None = None, depth: int = 0) -> Waiting[None]:
        """Reads one value. If it is a string, `ends_string` tells its closing quote from one that is not escaped."""
        scanner = self._scanner
        yield from scanner.take_spaces()
        if depth > MAX_JSON_DEPTH:
            raise MalformedError
        if (yield from scanner.take("{")):
            yield from self._container("{}", write, depth)
        elif (yield from scanner.take("[")):
            yield from self._container("[]", write, depth)
        elif (yield from scanner.take("(")):
            yield from self._container("[]", write, depth, ")")
        elif not (yield from self._string(write, ends_string)):
            word = yield from scanner.take_run(_SCALAR_RUN)
            if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
                raise MalformedError
            write(_CONSTANTS.get(word, word))

    def text_of_value(self) -> Waiting[str]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return "".join(pieces)

    def key(self) -> Waiting[str]:
        """Reads an object's key and its colon, and returns the key as JSON."""
        scanner = self._scanner
        yield from scanner.take_spaces()
        pieces: list[str] = []
        if not (yield from self._string(pieces.append, None)):
            bare = yield from scanner.take_run(BARE_KEY_RUN)
            if not bare:
                raise MalformedError
            pieces.append(quoted(bare))
        if (yield from scanner.match(":")) is None:
            raise MalformedError
        return "".join(pieces)

    def _container(self, brackets: str, write: Write, depth: int, written_closing: str = "") -> Waiting[None]:
        scanner = self._scanner
        opening, closing = brackets[0], brackets[1]
        write(opening)
        separator = ""
        may_go_on = True
        while (yield from scanner.match(written_closing or closing)) is None:
            if not may_go_on or (yield from scanner.is_at_end()):
                raise MalformedError
            if opening == "{":
                key = yield from self.key()
                separator += f"{key}: "
            write(separator)
            yield from self.value(write, None, depth + 1)
            separator = ", "
            may_go_on = (yield from scanner.match(",")) is not None
        write(closing)

    def _string(self, write: Write, ends_string: EndsString | None) -> Waiting[bool]:
        """Reads a string, if one comes next."""
        scanner = self._scanner
        for quote in filter(None, (self._marker_quote, '"""', "'''", '"', "'")):
            if (yield from scanner.take(quote)):
                break
        else:
            return False
        has_escapes = quote != self._marker_quote
        plain = run_without(quote[0] + "\\" * has_escapes)
        write('"')
        while char := (yield from scanner.peek()):
            if text := scanner.take_available(plain):
                write(escaped(text))
            elif char == "\\":
                write(escaped((yield from self._escape())))
            elif not (yield from scanner.take(quote)):
                write(escaped(scanner.advance()))
            elif ends_string and has_escapes and not (yield from ends_string()):
                write(escaped(quote))
            else:
                write('"')
                return True
        raise MalformedError

    def _escape(self) -> Waiting[str]:
        """Reads an escape sequence. As in Python, a backslash that begins none stands for itself."""
        scanner = self._scanner
        code = yield from self._hex_escape()
        if code is None:
            scanner.advance()
            letter = yield from scanner.peek()
            return _ESCAPES[scanner.advance()] if letter in _ESCAPES else "\\"
        if 0xD800 <= code < 0xDC00:
            start = scanner.at
            low = yield from self._hex_escape()
            if low is not None and 0xDC00 <= low < 0xE000:
                return chr(0x10000 + (code - 0xD800) * 0x400 + low - 0xDC00)
            scanner.at = start
        return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)

    def _hex_escape(self) -> Waiting[int | None]:
        """Reads an escape such as `\\u00f8`, or nothing."""
        scanner = self._scanner
        start = scanner.at
        if (yield from scanner.take("\\")) and (length := _HEX_ESCAPES.get((yield from scanner.peek()))):
            scanner.advance()
            digits = ""
            while len(digits) < length and (yield from scanner.peek()) in _HEX_DIGITS:
                digits += scanner.advance()
            if len(digits) == length:
                return int(digits, 16)
        scanner.at = start
        return None


def as_json(text: str) -> str | None:
    """Returns the value that a whole text spells, as JSON, or None if it spells none."""
    scanner = Scanner()
    scanner.text = text.strip()
    if scanner.text.startswith("("):  # a remark is likelier than a tuple
        return None
    scanner.has_ended = True
    pieces: list[str] = []
    try:
        next(LiteralReader(scanner).value(pieces.append), None)  # the text has ended, so it never waits
    except MalformedError:
        return None
    return "".join(pieces) if scanner.at == len(scanner.text) else None


def type_of(written: str) -> str:
    """Returns the type of a value that `as_json` wrote."""
    by_first = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
    return by_first.get(written[0]) or ("integer" if written.lstrip("-").isdigit() else "number")
