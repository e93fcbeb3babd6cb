"""Reads arguments that a model writes one by one, in XML, in tags or as Python's keywords, and writes them as JSON."""

import contextlib
import functools
from typing import NamedTuple

from continuo.configs.limits import MAX_JSON_DEPTH
from continuo.managers.replies.format import ArgumentForm, CallFormat, ValueTypes
from continuo.managers.replies.literals import (
    EndsString,
    LiteralReader,
    MalformedError,
    Write,
    as_json,
    escaped,
    quoted,
    type_of,
)
from continuo.managers.replies.patterns import KEY, SPACE, split_after_marker, trigger, visible_atoms
from continuo.managers.replies.scanner import Found, Scanner, Waiting, run_without


class _Closing(NamedTuple):
    """What ends a list of arguments."""

    pattern: str
    known: Found
    ends_call: bool = False


class TaggedReader:
    """Reads one call's arguments, up to its tail."""

    def __init__(self, scanner: Scanner, call: CallFormat, write: Write, is_trusted: bool) -> None:
        """Unless the call `is_trusted`, a value that runs on into the next call is taken to lack its closing."""
        assert call.arguments
        self._next_call = "" if is_trusted else call.tail + (call.between or "") + call.head
        self._scanner = scanner
        self._call = call
        self._syntax = call.arguments
        self._write = write
        self._literals = LiteralReader(scanner, self._syntax.quote if self._syntax.has_own_literals else "")
        # The longest first, since one may begin with another.
        self._forms = sorted(self._syntax.forms, key=lambda form: -len(visible_atoms(form.before)))

    def read(self, types: ValueTypes, known: Found) -> Waiting[None]:
        """`known` has the placeholders of the call's head."""
        return self._members(types, _Closing(self._call.tail, known, ends_call=True), "{}", 0)

    def _members(self, types: ValueTypes, closing: _Closing, brackets: str, depth: int) -> Waiting[None]:
        scanner = self._scanner
        if depth > MAX_JSON_DEPTH:
            raise MalformedError
        self._write(brackets[0])
        separator = ""
        while not (yield from self._sees_closing(closing, may_be_missing=bool(separator))):
            if separator and (yield from scanner.match(self._syntax.between)) is None:
                raise MalformedError
            if separator and self._syntax.quote and (yield from self._sees_closing(closing, may_be_missing=False)):
                break  # Python allows a last comma
            is_array = brackets == "[]"
            form, found = yield from self._opening(types, is_array)
            self._write(separator if is_array else f"{separator}{quoted(found[KEY])}: ")
            yield from self._value(form, found, types.of_member(None if is_array else found[KEY]), closing, depth)
            separator = ", "
        self._write(brackets[1])

    def _opening(self, types: ValueTypes, is_array: bool) -> Waiting[tuple[ArgumentForm, Found]]:
        """Reads the text before a value. Of the forms that fit it, one that the schema allows comes first."""
        scanner = self._scanner
        start = scanner.at
        fitting = []
        for form in self._forms:
            if (found := (yield from scanner.match(form.before))) is not None:
                is_allowed = not set(form.types).isdisjoint(types.of_member(None if is_array else found[KEY]).types)
                end = scanner.at
                has_members = form.nests and (yield from self._sees_members(form))
                fitting.append(((has_members, is_allowed, form.types != ("array",)), end, form, found))
            scanner.at = start
        if not fitting:
            raise MalformedError
        _, scanner.at, form, found = max(fitting, key=lambda entry: entry[0])
        return form, found

    def _sees_members(self, form: ArgumentForm) -> Waiting[bool]:
        """Returns whether a nested value has a first member, of the kind that `form` is for."""
        found = yield from self._sees_argument()
        return (
            found is not None
            and not found[KEY].startswith("/")
            and ((found[KEY] == self._syntax.item_key) == (form.types == ("array",)))
        )

    def _value(
        self, form: ArgumentForm, found: Found, types: ValueTypes, closing: _Closing, depth: int
    ) -> Waiting[None]:
        goes_on = functools.partial(self._goes_on, form, found, closing)
        if form.nests:
            brackets = "[]" if form.types == ("array",) else "{}"
            yield from self._members(types, _Closing(form.after, found), brackets, depth + 1)
        elif self._syntax.quote:
            yield from self._literals.value(self._write, goes_on)
        elif form.types == ("string",) or (types.types == ("string",) and "string" in form.types):
            self._write('"')
            yield from self._bare_text(form, goes_on, lambda text: self._write(escaped(text)))
            self._write('"')
        else:
            pieces = [(yield from self._container_text(goes_on))]
            if not pieces[0]:
                yield from self._bare_text(form, goes_on, pieces.append)
            self._write(_typed("".join(pieces), form, types))
        if (yield from self._scanner.match(form.after, found)) is None:
            raise MalformedError

    def _container_text(self, goes_on: EndsString) -> Waiting[str]:
        """Reads an array or an object that is a whole value, or nothing. Its strings may hold the closing text."""
        scanner = self._scanner
        start = scanner.at
        yield from scanner.take_spaces()
        first = scanner.at
        with contextlib.suppress(MalformedError):
            if (yield from scanner.peek()) in ("[", "{"):
                yield from self._literals.text_of_value()
                if (yield from goes_on()):
                    return scanner.text[first : scanner.at]
        scanner.at = start
        return ""

    def _bare_text(self, form: ArgumentForm, goes_on: EndsString, write: Write) -> Waiting[None]:
        """Reads a value up to `form.after`. Only the very white space that the form has is taken off it."""
        scanner = self._scanner
        yield from scanner.take(form.before[len(form.before.rstrip(SPACE)) :])
        after = form.after.lstrip(SPACE)
        padding = form.after[: len(form.after) - len(after)]
        starts = (padding + after[0], after[0])
        plain = run_without(padding[:1] + after[0])
        while (yield from scanner.peek()):
            if text := scanner.take_available(plain):
                write(text)
                continue
            for start in starts:
                if (yield from scanner.sees(start)) and (yield from goes_on()):
                    return
            may_be_next_call = self._next_call and (yield from scanner.sees(trigger(self._next_call)))
            if may_be_next_call and (yield from scanner.sees_match(self._next_call)):
                raise MalformedError
            write(scanner.advance())
        raise MalformedError

    def _goes_on(self, form: ArgumentForm, found: Found, closing: _Closing) -> Waiting[bool]:
        """Returns whether a value ends here. What follows decides, since the value may hold its own closing text."""
        scanner = self._scanner
        start = scanner.at
        goes_on = (yield from scanner.match(form.after, found)) is not None
        if goes_on and not (yield from self._sees_closing(closing, may_be_missing=True, looks_further=True)):
            has_separator = (yield from scanner.match(self._syntax.between)) is not None
            has_argument = has_separator and (yield from self._sees_argument()) is not None
            if not self._syntax.quote:
                goes_on = has_argument or (yield from self._is_cut_markup())
            elif not has_argument:
                goes_on = has_separator and (yield from self._sees_closing(closing, False, looks_further=True))
        scanner.at = start
        return goes_on

    def _is_cut_markup(self) -> Waiting[bool]:
        """Returns whether the text ends in what may be the start of a tag."""
        start = self._scanner.at
        yield from self._scanner.take_spaces()
        is_cut = (yield from self._scanner.take("<")) and not (yield from self._scanner.skip_to(">"))
        is_cut = is_cut and not (yield from self._scanner.peek())
        self._scanner.at = start
        return is_cut

    def _sees_argument(self) -> Waiting[Found | None]:
        start = self._scanner.at
        for form in self._forms:
            if (found := (yield from self._scanner.match(form.before))) is not None:
                self._scanner.at = start
                return found
        return None

    def _sees_closing(self, closing: _Closing, may_be_missing: bool, looks_further: bool = False) -> Waiting[bool]:
        scanner = self._scanner
        start = scanner.at
        if not closing.ends_call:
            is_there = (yield from scanner.match(closing.pattern, closing.known)) is not None
        elif (yield from scanner.match(_first_part(closing.pattern), closing.known)) is None:
            is_there = may_be_missing and (yield from scanner.is_at_end()) and not scanner.is_cut
        else:
            is_there = not (looks_further and self._syntax.quote) or (yield from self._sees_after_call(start, closing))
        scanner.at = start
        return is_there

    def _sees_after_call(self, start: int, closing: _Closing) -> Waiting[bool]:
        """Returns whether what looks like a call's tail, such as `)`, is followed by what may follow a call."""
        scanner = self._scanner
        scanner.at = start
        yield from scanner.match_start(closing.pattern, closing.known)
        if (yield from scanner.is_at_end()):
            return True
        for pattern in ((self._call.between or "") + self._call.head, split_after_marker(self._call.end)[0]):
            if visible_atoms(pattern) and (yield from scanner.match(pattern)) is not None:
                return True
        return False


@functools.lru_cache(64)
def _first_part(pattern: str) -> str:
    """Returns as much of a closing pattern as tells it from an argument: a closing tag is enough."""
    return split_after_marker(pattern)[0] if "</" in pattern else pattern


def _typed(text: str, form: ArgumentForm, types: ValueTypes) -> str:
    """Returns bare text as JSON: the value that it spells, unless only a string is wanted."""
    written = as_json(text)
    if written is None:
        return quoted(text)
    kind = type_of(written)
    if "string" in form.types and "string" in types.types:
        is_wanted = kind in types.types or (kind == "integer" and "number" in types.types)
        if kind == "string" or not is_wanted or text in types.strings:
            return quoted(text)
    return written
