"""Reads a reply's tool calls, by one `CallFormat`."""

import functools
import json
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from continuo.managers.chat.tools import TOOL_NAME
from continuo.managers.replies.format import ANY_VALUE, CallFormat, ExpectedReply
from continuo.managers.replies.literals import LiteralReader, MalformedError, as_json
from continuo.managers.replies.patterns import NAME, is_distinctive
from continuo.managers.replies.scanner import Found, Scanner, Waiting
from continuo.managers.replies.tagged import TaggedReader

PartKind = Literal["reasoning", "text", "call", "arguments"]  # a call's text is its name; its arguments follow
Emit = Callable[[PartKind, str], None]

_OBJECT_HEAD = re.compile(r'(.*?)\{(?=\s*").*?"(\w+)"\s*:\s*"\{name\}".*"(\w+)"\s*:\s*', re.DOTALL)
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_LABEL_KEYS = ("type", "id")


class _ObjectCall(NamedTuple):
    """A format whose call is a JSON object. Models vary the order and the names of its keys."""

    before: str
    name_key: str
    arguments_key: str
    after: str


@functools.lru_cache(64)
def _as_object_call(call: CallFormat) -> _ObjectCall | None:
    head = _OBJECT_HEAD.fullmatch(call.head)
    if call.arguments or not head or "}" not in call.tail:
        return None
    return _ObjectCall(head[1], head[2], head[3], call.tail.rpartition("}")[2])


class CallReader:
    """Reads one run of calls. It emits each when it is whole, or as it comes if `streams` is set."""

    def __init__(self, scanner: Scanner, call: CallFormat, expected: ExpectedReply, emit: Emit, streams: bool) -> None:
        self._scanner = scanner
        self._format = call
        self._expected = expected
        self._emit = emit
        self._streams = streams
        self._literals = LiteralReader(scanner)
        # With no markup before it, only a known tool tells a call from an answer in JSON.
        self._needs_known_tool = not is_distinctive(call.start)
        self._name = ""  # of the call that is being read
        self._arguments: list[str] = []  # that have not been emitted
        self._is_emitted = False
        self._is_inside_tags = False  # the last call's closing tag has not come, so another object may
        self.num_calls = 0
        self.is_unfinished = False  # the last call was emitted, and then not completed
        self.failed_at = 0  # where a call turned out to be malformed

    def read(self) -> Waiting[None]:
        """Reads as many calls as there are. It stops before any text that is no part of one."""
        scanner = self._scanner
        start = scanner.at
        if (yield from scanner.match(self._format.begin)) is None:
            return
        while (yield from self._call()):
            if self.is_unfinished:
                return
            start = scanner.at
            yield from scanner.match(self._format.between or "")
        scanner.at = start
        if self.num_calls:
            yield from scanner.match_start(self._format.end)

    def _call(self) -> Waiting[bool]:
        """Reads one call with its tail, and returns whether there was one."""
        scanner = self._scanner
        scanner.ran_out = False
        self._name = ""
        self._arguments = []
        self._is_emitted = False
        as_object = _as_object_call(self._format)
        found = yield from scanner.match(as_object.before if as_object else self._format.head)
        if found is None and self._is_inside_tags:
            yield from scanner.match(",")
            found = {}
        if found is None:
            return False
        start = scanner.at
        try:
            yield from self._object(as_object) if as_object else self._named(found)
        except MalformedError:
            is_cut = scanner.is_cut and scanner.ran_out and bool(self._name and self._arguments)
            if not (is_cut or self._is_emitted):
                self.failed_at = scanner.at if scanner.at > start else 0
                return False
            scanner.at = len(scanner.text) if is_cut or scanner.ran_out else scanner.at
            self.is_unfinished = True
        self._flush()
        if not self.is_unfinished:
            num_atoms = yield from scanner.match_start(as_object.after if as_object else self._format.tail, found)
            self._is_inside_tags = bool(as_object and as_object.after.strip()) and num_atoms == 0
        return True

    def _named(self, found: Found) -> Waiting[None]:
        """Reads the arguments that follow a head."""
        scanner = self._scanner
        self._take_name(found[NAME])
        if self._format.arguments:
            types = self._expected.tools.get(self._name, ANY_VALUE)
            yield from TaggedReader(scanner, self._format, self._write, self._streams).read(types, found)
        elif (yield from scanner.sees_match("{")):
            yield from self._literals.value(self._write)
        elif (yield from self._sees_no_arguments()):
            self._write("{}")
        else:
            raise MalformedError

    def _sees_no_arguments(self) -> Waiting[bool]:
        if (yield from self._scanner.is_at_end()):
            return not self._scanner.is_cut
        following = self._format.tail.strip() or (self._format.between or "") + self._format.head
        return (yield from self._scanner.sees_match(following))

    def _object(self, keys: _ObjectCall) -> Waiting[None]:
        """Reads a call such as {"name": ..., "arguments": ...}. Its last brace may be missing."""
        scanner = self._scanner
        if (yield from scanner.match("{")) is None:
            raise MalformedError
        has_arguments = has_other_keys = False
        while True:
            key = json.loads((yield from self._literals.key()))
            if key in (keys.arguments_key, *_ARGUMENT_KEYS) and not has_arguments:
                has_arguments = True
                yield from self._object_arguments()
            elif key == keys.name_key and not self._name:
                self._take_name(json.loads((yield from self._short_value())))
            else:
                has_other_keys |= key not in _LABEL_KEYS and f'"{key}"' not in self._format.head
                yield from self._literals.text_of_value()
            if (yield from scanner.match(",")) is None:
                break
        is_closed = (yield from scanner.match("}")) is not None
        if not is_closed and not (has_arguments and (yield from self._sees_end_of_object(keys))):
            raise MalformedError
        # With no arguments, other keys are likely to be the arguments, in the wrong place.
        if not self._name or (has_other_keys and (self._needs_known_tool or not has_arguments)):
            raise MalformedError
        if not has_arguments:
            self._write("{}")

    def _sees_end_of_object(self, keys: _ObjectCall) -> Waiting[bool]:
        """Returns whether what follows a call comes next, where only the call's last brace is missing."""
        start = self._scanner.at
        following = keys.after.strip() or self._format.end
        is_there = (yield from self._scanner.match_start(following)) > 0 or (yield from self._scanner.is_at_end())
        self._scanner.at = start
        return is_there

    def _short_value(self) -> Waiting[str]:
        """Reads a value that is to be a string. `json.loads` would refuse a huge number."""
        written = yield from self._literals.text_of_value()
        if not written.startswith('"'):
            raise MalformedError
        return written

    def _object_arguments(self) -> Waiting[None]:
        if (yield from self._scanner.sees_match("{")):
            yield from self._literals.value(self._write)
            return
        written = yield from self._literals.text_of_value()
        if written.startswith('"'):  # some models write the arguments as a string, as the API does
            written = as_json(json.loads(written) or "{}") or ""
        if written != "null" and not written.startswith("{"):
            raise MalformedError
        self._write("{}" if written == "null" else written)

    def _take_name(self, name: str) -> None:
        if not TOOL_NAME.fullmatch(name) or (self._needs_known_tool and name not in self._expected.tools):
            raise MalformedError
        self._name = name

    def _write(self, piece: str) -> None:
        self._arguments.append(piece)
        if self._streams and self._name:
            self._flush()

    def _flush(self) -> None:
        if not self._is_emitted:
            self._is_emitted = True
            self.num_calls += 1
            self._emit("call", self._name)
        self._emit("arguments", "".join(self._arguments))
        self._arguments = []
