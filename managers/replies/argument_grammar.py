"""Writes the Lark rules for one tool's arguments, in a format that writes them one by one.

A value that is JSON in that format is left to llguidance's own compiler of schemas.
"""

import json
from typing import Any

from continuo.managers.replies.format import ArgumentForm, TaggedArguments
from continuo.managers.replies.lark import ANY_TEXT, LarkRules, regex
from continuo.managers.replies.patterns import KEY, visible_atoms
from continuo.managers.replies.scanner import LONGEST_PLACEHOLDER, key_characters
from continuo.managers.replies.schema_branches import SchemaBranches
from continuo.managers.replies.text_schemas import TEXT_KEYWORDS, text_expression
from continuo.managers.replies.value_types import value_types
from continuo.managers.replies.writer import write_argument, write_literal
from continuo.managers.structured.constraints import arguments_grammar, literal
from continuo.managers.structured.schemas import ABOUT_TYPE, CONSTRAINING, FORMATS, Schema, check_width

_OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
_ARRAY_KEYWORDS = frozenset({"type", "items", "minItems", "maxItems"})
_PYTHON_STRING = r"/'(?:[^'\\]|\\[^\n])*'/"
_LOOKS = {
    "integer": "-?[0-9]+",
    "number": "-?[0-9][0-9.eE+-]*",
    "boolean": "[Tt]rue|[Ff]alse",
    "null": "null|None",
    "array": r"\[(?s:.*)\]",
    "object": r"\{(?s:.*)\}",
}
_OTHER_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"


class ArgumentGrammar:
    def __init__(self, rules: LarkRules, syntax: TaggedArguments, schema: Schema, skipped: set[str]) -> None:
        """`skipped` gets the keywords of the tool's `schema` that the rules do not enforce."""
        self._rules = rules
        self._syntax = syntax
        self._schema = schema
        self._skipped = skipped
        self._branches = SchemaBranches(schema, skipped)
        self._types = value_types(schema, schema, 1)
        self._names: dict[tuple[str | None, str], str] = {}  # by key and schema, so that a schema may refer to itself

    def build(self) -> str:
        check_width(self._schema)
        objects = [branch for branch in self._branches.of(self._schema) if branch["type"] == "object"]
        for branch in objects:
            self._skipped |= _keywords(branch) - _OBJECT_KEYWORDS
        return self._one_of([self._members(branch) for branch in objects])

    def _members(self, schema: Schema) -> str:
        """Matches an object's members, in the schema's order."""
        rules = self._rules
        others = schema.get("additionalProperties", True)
        required = schema.get("required", ())
        properties = {key: own for key, own in schema.get("properties", {}).items() if own is not False}
        properties |= {key: others for key in required if key not in properties}
        keys = sorted(properties, key=str.lower) if self._syntax.sorts_keys else list(properties)
        between = rules.text(self._syntax.between)
        first = later = ""  # the members from here on, if they are the first and if they are not
        if others is not False and (other := self._other_argument(others, keys)):
            later = rules.rule(f"({between} {other})*")
            first = rules.rule(f"({other} {later})?")
        for key in reversed(keys):
            from_here = f"{self._argument(key, properties[key])} {later}"
            is_optional = key not in required
            first = rules.one_of([from_here, first] if is_optional else [from_here])
            with_between = f"{between} {from_here}"
            later = rules.one_of([with_between, later] if is_optional else [with_between]) if between else first
        return first

    def _other_argument(self, schema: Any, listed: list[str]) -> str | None:
        """Matches an argument whose key is not listed, unless the format repeats the key after the value."""
        if any(KEY in form.after for form in self._syntax.forms):
            return None
        key = self._rules.terminal(" & ".join([_OTHER_KEY, *(f"~/{regex(own)}/" for own in listed)]))
        alternatives = []
        for branch in self._branches.of(schema):
            form = self._form(branch)
            before, _, after = form.before.partition(KEY)
            rest = self._value(branch, form, "", self._rivals("", schema))
            alternatives.append(f"{self._rules.text(before)} {key} {self._rules.text(after)} {rest}")
        return self._rules.one_of(alternatives) if alternatives else None

    def _argument(self, key: str, schema: Any) -> str:
        self._check_key(key)
        identity = (key, json.dumps(schema))
        if identity not in self._names:
            name = self._names[identity] = self._rules.new_name()
            alternatives = []
            rivals = self._rivals(key, schema)
            for branch in self._branches.of(schema):
                if "enum" in branch:
                    alternatives += [
                        self._rules.fixed(write_argument(self._syntax, key, own)) for own in branch["enum"]
                    ]
                else:
                    form = self._form(branch)
                    alternatives.append(
                        f"{self._rules.text(form.before, {KEY: key})} {self._value(branch, form, key, rivals)}"
                    )
            self._rules.define(name, self._one_of(alternatives))
        return self._names[identity]

    def _check_key(self, key: str) -> None:
        atoms = visible_atoms(self._syntax.forms[0].before)
        following = "".join(atoms[atoms.index(KEY) + 1 :])[:1]
        if (
            key != key.strip()
            or not 0 < len(key) <= LONGEST_PLACEHOLDER
            or not key_characters(following).fullmatch(key)
        ):
            raise ValueError(f"this model's format cannot spell the property name {key[:80]!r}")

    def _form(self, schema: Schema) -> ArgumentForm:
        """Returns the form for a schema of one type. It nests only if `_nested` can enforce the schema."""
        fitting = [form for form in self._syntax.forms if schema["type"] in form.types]
        return next((form for form in fitting if not form.nests or _can_nest(schema)), self._syntax.forms[0])

    def _rivals(self, key: str, schema: Any) -> set[str]:
        """Returns the types that the parser may take an argument's text for, unless any value will do."""
        if not isinstance(schema, dict) or CONSTRAINING.isdisjoint(schema):
            return set()
        by_key = self._types.properties[key].types if key in self._types.properties else ()
        return {*by_key, *value_types(schema, self._schema, 0).types}

    def _value(self, schema: Schema, form: ArgumentForm, key: str, rivals: set[str]) -> str:
        """Matches a value of one type, and the text after it. A bare string may not look like one of `rivals`."""
        after = self._rules.text(form.after, {KEY: key})
        if form.nests:
            return f"{self._nested(schema)} {after}"
        if schema["type"] != "string" or self._syntax.quote:
            return f"{self._literal(schema)} {after}"
        if "enum" in schema:
            return f"{self._rules.one_of(list(map(self._rules.fixed, schema['enum'])))} {after}"
        looks = [pattern for kind, pattern in _LOOKS.items() if kind in rivals and kind in form.types]
        text = f"({self._text(schema)} & ~/\\s*(?:{'|'.join(looks)})\\s*/)" if looks else self._text(schema)
        return self._rules.through(text, form.after, {KEY: key})

    def _nested(self, schema: Schema) -> str:
        if schema["type"] == "object":
            return self._members(schema)
        item = self._argument(self._syntax.item_key, schema.get("items", True))
        return self._repeated(item, self._rules.text(self._syntax.between), schema)

    def _literal(self, schema: Schema) -> str:
        rules = self._rules
        syntax = self._syntax
        kind = schema["type"]
        constants = {"boolean": [True, False], "null": [None]}.get(kind)
        if values := schema.get("enum", constants):
            return rules.one_of([rules.fixed(write_literal(syntax, value)) for value in values])
        if syntax.has_own_literals and kind == "string":
            return f"{rules.text(syntax.quote)} {rules.through(self._text(schema), syntax.quote)}"
        if syntax.has_own_literals and _can_nest(schema):
            if kind == "object":
                return f'"{{" {self._members(schema)} "}}"'
            return f'"[" {self._repeated(self._item(schema.get("items", True)), literal(","), schema)} "]"'
        as_json = rules.other(arguments_grammar(self._branches.standalone(schema)))
        if syntax.quote == "'" and kind == "string" and _keywords(schema) == {"type"}:
            return rules.one_of([_PYTHON_STRING, as_json])
        return as_json

    def _item(self, schema: Any) -> str:
        identity = (None, json.dumps(schema))
        if identity not in self._names:
            name = self._names[identity] = self._rules.new_name()
            self._rules.define(name, self._one_of([self._literal(branch) for branch in self._branches.of(schema)]))
        return self._names[identity]

    def _repeated(self, item: str, between: str, schema: Schema) -> str:
        least = int(schema.get("minItems", 0))
        most = int(schema["maxItems"]) if "maxItems" in schema else None
        if most == 0:
            return ""
        more = "" if most == 1 else f"({between} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f"({item} {more})" + ("?" if least == 0 else "")

    def _text(self, schema: Schema) -> str:
        self._skipped |= _keywords(schema) - TEXT_KEYWORDS
        if "format" in schema and schema["format"] not in FORMATS:
            self._skipped.add("format")
        return text_expression(schema) if _keywords(schema) != {"type"} else ANY_TEXT

    def _one_of(self, alternatives: list[str]) -> str:
        if not alternatives:
            raise ValueError("no value fits a part of the schema")
        return self._rules.one_of(alternatives)


def _keywords(schema: Schema) -> set[str]:
    """Returns the keywords of a schema of one type that apply to that type."""
    return {keyword for keyword in schema if schema["type"] in ABOUT_TYPE.get(keyword, (schema["type"],))}


def _can_nest(schema: Schema) -> bool:
    """Returns whether an object's or an array's schema can be enforced member by member."""
    if schema["type"] == "array":
        return _keywords(schema) <= _ARRAY_KEYWORDS and isinstance(schema.get("items"), dict)
    is_closed = schema.get("additionalProperties") is False
    return schema["type"] == "object" and is_closed and _keywords(schema) <= _OBJECT_KEYWORDS
