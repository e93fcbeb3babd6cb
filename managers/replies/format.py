"""The description of a model's replies, as data.

Its texts are patterns: `{name}`, `{id}` and `{key}` stand for a tool's name, a call's id and an argument's key.
`{any}` stands for whatever else a header has.
"""

import msgspec

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


class ArgumentForm(msgspec.Struct, frozen=True, omit_defaults=True):
    """The text around one argument's value, if that is of one of `types`."""

    before: str
    after: str = ""
    types: tuple[str, ...] = JSON_TYPES
    nests: bool = False  # the value's members are written as arguments too


class TaggedArguments(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Arguments that are written one by one, and not as a JSON object."""

    forms: tuple[ArgumentForm, ...]
    between: str = ""
    quote: str = ""  # around a string. With none, a string is bare text, and only the schema tells it from a number
    item_key: str = ""  # of a nested array's items
    python_constants: bool = False  # True, False and None
    sorts_keys: bool = False

    @property
    def has_own_literals(self) -> bool:
        """Whether `quote` is a marker. Strings then have no escapes, and objects' keys have no quotes."""
        return len(self.quote) > 1


class CallFormat(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One way to write tool calls: `begin`, the calls with `between` between them, and `end`.

    A call is `head`, its arguments and `tail`.
    """

    begin: str = ""
    head: str
    arguments: TaggedArguments | None = None  # None for a JSON object
    tail: str = ""
    between: str | None = ""  # None if a reply has one call at most
    end: str = ""  # it may run on into the end of the turn, so a model can stop anywhere in it
    is_slip: bool = False  # models write it by mistake, so it is read but never forced

    @property
    def start(self) -> str:
        """The pattern from the beginning of a reply's calls to the first one's arguments."""
        return self.begin + self.head


class Reasoning(msgspec.Struct, frozen=True, array_like=True):
    opening: str
    closing: str


class ReplyFormat(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one model writes its replies."""

    reasoning: Reasoning | None = None
    text_openings: tuple[str, ...] = ()  # such as the header of Harmony's final channel
    turn_end: str = ""  # a model whose EOS tokens lack it writes it as text
    calls: tuple[CallFormat, ...] = ()  # all are read, and the first is the one that is taught

    @property
    def needs_parser(self) -> bool:
        return bool(self.reasoning or self.text_openings or self.turn_end or self.calls)

    @property
    def patterns(self) -> list[str]:
        """Every pattern that a parser looks for."""
        found = [
            self.turn_end,
            *self.text_openings,
            *(msgspec.structs.astuple(self.reasoning) if self.reasoning else ()),
        ]
        for call in self.calls:
            found += [call.begin, call.head, call.tail, call.between or "", call.end]
            if call.arguments:
                found += [call.arguments.between, call.arguments.quote]
                found += [text for form in call.arguments.forms for text in (form.before, form.after)]
        return found


class ValueTypes(msgspec.Struct, frozen=True, omit_defaults=True):
    """As much of a schema as it takes to give a type to a value that was written as bare text."""

    types: tuple[str, ...] = JSON_TYPES
    properties: dict[str, "ValueTypes"] = {}
    items: "ValueTypes | None" = None  # of an array, or an object's other properties
    strings: tuple[str, ...] = ()  # constants that would otherwise be read as another type

    def of_member(self, key: str | None) -> "ValueTypes":
        """Returns the types of a property, or with None of an array's items."""
        return (self.properties.get(key) if key is not None else None) or self.items or ANY_VALUE


ANY_VALUE = ValueTypes()


class ExpectedReply(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one request's reply may hold."""

    format: ReplyFormat  # without the reasoning or the calls that this request rules out
    begins_reasoning: bool = False  # the prompt has opened the reasoning
    has_closed_reasoning: bool = False  # the prompt has. Some models write an empty one all the same
    begins_text: bool = False  # the prompt has begun the answer
    tools: dict[str, ValueTypes] = {}  # by name
    parallel_calls: bool = True
    has_only_calls: bool = False  # the grammar allows nothing else
    streams_calls: bool = False  # or else a call is held until it is known to be well formed
    hidden: tuple[str, ...] = ()  # special tokens, which are in the text only for the parser's sake
