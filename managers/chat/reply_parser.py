"""Divides a reply's text, as it streams, into reasoning, an answer and tool calls.

The parser is one generator, which yields whenever it cannot decide without more text. So no decision depends
on where the text was cut. What follows an opener and turns out to be no call is kept, as part of the answer.
"""

import json
import re
from collections.abc import Callable, Generator, Iterable
from typing import Literal, NamedTuple, TypeVar

from continuo.managers.chat.formats import ARGUMENTS, CALL_ID, TOOL_FORMATS, ToolFormat
from continuo.managers.chat.tools import TOOL_NAME
from continuo.managers.messages import ReplyFormat
from continuo.managers.validation import well_formed

T = TypeVar("T")
Waiting = Generator[None, None, T]  # it yields until there is enough text, and then returns a `T`
_CALL_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*'
)
_CALL_KEYS = {"type", "id", "name", "arguments", "parameters"}
_LONGEST_HEAD = 1024
_SPACE = " \t\r\n"


class Part(NamedTuple):
    kind: Literal["reasoning", "text", "call", "arguments"]  # a call's text is its name; its arguments follow
    text: str


class ReplyParser:
    """The streaming parser of one reply's reasoning and tool calls."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._reply = reply
        self._unread = ""
        self._has_ended = False
        self._parts: list[Part] = []
        self._spaces = ""  # held back, because a marker after them would make them layout
        self._undecided: list[str] = []  # read since an opener or a call, and not yet known to be a call
        self._num_calls = 0
        self.is_reasoning = reply.begins_reasoning
        self.is_in_call = False
        self._parsing = self._parse()

    def feed(self, text: str, is_last: bool = False) -> list[Part]:
        """Adds text, and returns the parts that have now been decided."""
        self._unread += text
        self._has_ended = is_last
        next(self._parsing, None)
        parts = self._parts
        self._parts = []
        return parts

    def _parse(self) -> Waiting[None]:
        form = TOOL_FORMATS.get(self._reply.tool_format or "")
        if tags := self._reply.reasoning_tags:
            yield from self._reasoning(*tags)
        if form and form.may_be_bare:
            self._spaces += yield from self._take_while(_SPACE.__contains__)
            if self._unread.startswith("{"):
                yield from self._calls(form, "")
        openers = form.openers if form else ()
        while marker := (yield from self._pass_until((*openers, *self._reply.hidden), "text")):
            if form and marker in openers:
                yield from self._calls(form, marker)
        if not self._num_calls:
            self._emit("text", self._spaces)

    def _reasoning(self, opening: str, closing: str) -> Waiting[None]:
        self._spaces = yield from self._take_while(_SPACE.__contains__)
        if (yield from self._take_one_of([opening])) or self.is_reasoning:
            self.is_reasoning = True
            self._spaces = ""
            yield from self._take_while(_SPACE.__contains__)
            yield from self._pass_until([closing], "reasoning")
            self.is_reasoning = False
            self._spaces = ""
            yield from self._take_while("\n".__eq__)

    def _calls(self, form: ToolFormat, opener: str) -> Waiting[None]:
        """Reads calls and what lies between them, until something else comes."""
        self._undecided = [opener]
        called = False
        is_closed = False  # by a closer or a bracket, so that only a new opener can begin another call
        markers = (*form.openers, *form.closers, *_SPACE)
        while True:
            while skipped := (yield from self._take_one_of(markers if is_closed else (*markers, *"[],;"))):
                self._undecided.append(skipped)
                if skipped in form.openers:
                    is_closed = False
                elif skipped in (*form.closers, "]"):
                    is_closed = True
            after_layout = len(self._undecided)
            if is_closed:
                is_call = False
            elif self._unread.startswith("{"):
                is_call = yield from self._object_call(known_only=not opener)
            else:
                is_call = form.before_arguments == ARGUMENTS and (yield from self._named_call())
            if not is_call:
                break
            self._undecided = []
            called = True
        text = "".join(self._undecided[after_layout:] if called else self._undecided)
        for marker in self._reply.hidden:
            text = text.replace(marker, "")
        if called:
            self._spaces = "\n"  # or text before the calls and text after them would run together
        self._emit_spaced("text", text)

    def _object_call(self, known_only: bool) -> Waiting[bool]:
        """Reads {"name": ..., "arguments": ...}, and returns whether it was a call.

        The arguments are streamed if the keys come in that order.
        """
        start = len(self._undecided)
        depth = _Depth()
        while char := (yield from self._peek_json(depth)):
            if char == "{" and depth.level == 1 and not depth.in_string and len(self._undecided) < _LONGEST_HEAD:
                head = _CALL_HEAD.fullmatch("".join(self._undecided[start:]))
                if head and self._is_tool(head[1], known_only):
                    yield from self._arguments(head[1])
                    while depth.level and (yield from self._peek_json(depth)):
                        depth.read(self._take(1))
                    return True
            self._undecided.append(self._take(1))
            if not depth.read(char):
                return self._whole_call("".join(self._undecided[start:]), known_only)
        return False

    def _whole_call(self, text: str, known_only: bool) -> bool:
        """Emits a complete JSON object as a call if it is one, and returns whether it was."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return False
        if not self._is_tool(call.get("name"), known_only) or (known_only and call.keys() - _CALL_KEYS):
            return False
        arguments = call.get("arguments", call.get("parameters")) or {}
        self._begin_call(call["name"])
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        self._emit("arguments", well_formed(written))
        return True

    def _named_call(self) -> Waiting[bool]:
        """Reads name[ARGS]{...}, perhaps with an id after the name, and returns whether it was a call."""
        name = yield from self._take_while(TOOL_NAME.fullmatch)
        self._undecided.append(name)
        if name and (yield from self._take_one_of([CALL_ID])):
            call_id = yield from self._take_while(str.isalnum)
            self._undecided += [CALL_ID, call_id]
        if not name or not (yield from self._take_one_of([ARGUMENTS])):
            return False
        yield from self._take_while(_SPACE.__contains__)
        yield from self._arguments(name)
        return True

    def _arguments(self, name: str) -> Waiting[None]:
        self._begin_call(name)
        if not self._unread.startswith("{"):
            self._emit("arguments", "{}")
            return
        self.is_in_call = True
        depth = _Depth()
        while self.is_in_call and (char := (yield from self._peek_json(depth))):
            self._emit("arguments", self._take(1))
            self.is_in_call = depth.read(char)

    def _begin_call(self, name: str) -> None:
        self._num_calls += 1
        self._spaces = ""
        self._emit("call", name)

    def _is_tool(self, name: object, known_only: bool) -> bool:
        """Returns whether `name` can be a call's. With no opener, only a known tool tells a call from a JSON answer."""
        if known_only:
            return name in self._reply.tool_names
        return isinstance(name, str) and bool(TOOL_NAME.fullmatch(name))

    def _emit(self, kind: Literal["reasoning", "text", "call", "arguments"], text: str) -> None:
        if not text or (kind in ("call", "arguments") and self._num_calls > 1 and not self._reply.parallel_calls):
            return
        if kind == "text" and self._reply.has_only_calls:  # it is part of a call that was cut short
            return
        if kind != "call" and self._parts and self._parts[-1].kind == kind:
            text = self._parts.pop().text + text
        self._parts.append(Part(kind, text))

    def _emit_spaced(self, kind: Literal["reasoning", "text"], text: str) -> None:
        """Emits text, but holds back its trailing spaces until more text follows them."""
        stripped = text.rstrip(_SPACE)
        if stripped:
            self._emit(kind, self._spaces + stripped)
            self._spaces = ""
        self._spaces += text[len(stripped) :]

    def _pass_until(self, markers: Iterable[str], kind: Literal["reasoning", "text"]) -> Waiting[str]:
        """Emits the text before the first of `markers`, and returns that marker, or nothing at the end."""
        markers = tuple(markers)
        first_chars = {marker[0] for marker in markers}
        while (yield from self._has_more()):
            positions = [self._unread.index(char) for char in first_chars if char in self._unread]
            plain_length = min(positions, default=len(self._unread))
            if plain_length == 0:
                marker = yield from self._take_one_of(markers)
                if marker:
                    return marker
            self._emit_spaced(kind, self._take(plain_length or 1))
        return ""

    def _take_one_of(self, options: Iterable[str]) -> Waiting[str]:
        """Consumes and returns the first option that the text goes on with, or "" if there is none."""
        for option in options:
            while len(self._unread) < len(option) and option.startswith(self._unread) and not self._has_ended:
                yield
            if self._unread.startswith(option):
                return self._take(len(option))
        return ""

    def _take_while(self, accepts: Callable[[str], object]) -> Waiting[str]:
        taken = []
        while (yield from self._has_more()) and accepts(self._unread[0]):
            taken.append(self._take(1))
        return "".join(taken)

    def _peek_json(self, depth: "_Depth") -> Waiting[str]:
        """Returns the next character, or "" at the end or at a tag, where the model has left its braces open."""
        has_more = yield from self._has_more()
        return self._unread[0] if has_more and (depth.in_string or self._unread[0] != "<") else ""

    def _has_more(self) -> Waiting[bool]:
        while not self._unread and not self._has_ended:
            yield
        return bool(self._unread)

    def _take(self, count: int) -> str:
        taken = self._unread[:count]
        self._unread = self._unread[count:]
        return taken


class _Depth:
    """Counts braces outside JSON's strings."""

    def __init__(self) -> None:
        self.level = 0
        self.in_string = False
        self._is_escaped = False

    def read(self, char: str) -> bool:
        """Counts one character, and returns whether an object is still open."""
        if self._is_escaped:
            self._is_escaped = False
        elif char == '"':
            self.in_string = not self.in_string
        elif self.in_string:
            self._is_escaped = char == "\\"
        elif char == "{":
            self.level += 1
        elif char == "}":
            self.level -= 1
        return self.level > 0
