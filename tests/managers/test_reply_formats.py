"""Formats that are derived from templates: what the parser reads, and what the grammar allows."""

import functools
import json
import random

import jsonschema
import numpy as np
import pytest
from msgspec.structs import replace

from continuo.configs.errors import BadInputError, InvalidRequestError
from continuo.configs.parser_names import REASONING_PARSERS, TOOL_PARSERS
from continuo.configs.settings import load_settings
from continuo.engine.worker.grammars import GrammarCompiler
from continuo.managers.chat.conversation import Conversation
from continuo.managers.replies.known import FAMILIES, FAMILY_ALIASES, REASONING_FAMILIES
from continuo.managers.replies.writer import write_calls
from support.prompting import Front, function_tool, user
from support.replies import canonical, meaning, parsed
from support.reply_styles import STYLES, tokenizer_spec, written_reply

TEXT = {"type": "string"}


def tool(name, required=None, strict=None, defs=None, **properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
    }
    return function_tool(name, parameters=schema | ({"$defs": defs} if defs else {}), strict=strict)


WRITE = {"body": 'if a < b:\n    print("x")', "force": True, "lines": 2, "meta": {"owner": "7"}, "tags": ["a", "1"]}
CALLS = [("write", WRITE | {"version": "42"}), ("ping", {})]
TOOLS = [
    tool(
        "write",
        body=TEXT,
        force={"type": "boolean"},
        lines={"type": "integer"},
        meta={"type": "object", "properties": {"owner": TEXT}},
        tags={"type": "array", "items": TEXT},
        version=TEXT,
    ),
    tool("ping"),
]
SHORT = {"type": "string", "maxLength": 3}
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
HARD_TOOLS = [
    tool(
        "hard",
        required=["code", "kind"],
        strict=True,
        defs={"node": NODE, "day": {"type": "string", "format": "date"}},
        code={"type": "string", "pattern": "^[A-Z]{2}\\d$|^x$"},
        day={"$ref": "#/$defs/day"},
        kind={"enum": ["a b", 5, None]},
        list={"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 9}, "minItems": 1, "maxItems": 2},
        maybe={"anyOf": [SHORT, {"type": "boolean"}]},
        node={"$ref": "#/$defs/node"},
        pair={"type": "object", "properties": {"x": SHORT, "y": {"const": 1.5}}, "required": ["y"]},
    ),
    tool("ping", strict=True),
]
# A template that shows tools and no calls.
SILENT = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
every_style = pytest.mark.parametrize("style", STYLES)


@functools.cache
def front_of(template, **settings):
    front = Front(tokenizer_spec(template), max_model_len=1 << 20, **settings)
    front.compiler = GrammarCompiler(front.model)
    return front


def request_for(front, tools=TOOLS, params=None, **options):
    return front.request(Conversation([user("?")], tools=tools, **options), **params or {})


def allows(front, request, text):
    matcher = front.compiler.new_matcher(request.sampling.grammar)
    return matcher.consume_tokens(front.tokenizer.encode(text).ids) and matcher.is_accepting()


def random_reply(front, request, rng):
    """Walks through a grammar. It favours markers and punctuation, so that free text soon ends."""
    matcher = front.compiler.new_matcher(request.sampling.grammar)
    eos = front.model.eos_token_ids[0]
    favoured = {front.tokenizer.token_to_id(char) for char in "\"'<}],)"}
    ids = []
    while len(ids) < 1500:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask).tolist()
        ids += rng.choices(allowed, [150 if own > 255 else 12 if own in favoured else 1 for own in allowed])
        if ids[-1] == eos:
            return front.text(ids[:-1])
        assert matcher.consume_token(ids[-1]), matcher.get_error()
    return None


@every_style
def test_what_a_template_writes_is_read_back_and_allowed(style):
    template = STYLES[style]
    front = front_of(template)
    free = request_for(front)
    forced = request_for(front, tool_choice="required")
    for calls in (CALLS[:1], CALLS[1:], CALLS):
        text = written_reply(template, calls, thought="Hm.")
        assert meaning(parsed(free.reply, [text])) == ("Hm.", "", canonical(calls))
        assert meaning(parsed(forced.reply, text)) == ("Hm.", "", canonical(calls))
        if style != "pythonic":  # whose lists are forced to be JSON
            assert allows(front, forced, text)
    answer = written_reply(template, content="Yes.", thought="Hm.")
    assert meaning(parsed(request_for(front, tools=None).reply, answer)) == ("Hm.", "Yes.", [])
    assert not allows(front, forced, answer)
    assert allows(front, request_for(front, HARD_TOOLS), answer)
    assert allows(front, request_for(front, None, {"guided_choice": ["Yes."]}), answer)
    if style != "bare_json":
        both = written_reply(template, CALLS[1:], content="Wait.", thought="Hm.")
        assert meaning(parsed(free.reply, both)) == ("Hm.", "Wait.", canonical(CALLS[1:]))


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize("source", [*STYLES, "qwen3_coder", "mistral", "openai", "llama3_json", "gemma4", "pythonic "])
def test_whatever_a_grammar_allows_is_read_as_calls_that_fit_their_schemas(source, choice):
    front = front_of(STYLES[source]) if source in STYLES else front_of(SILENT, tool_call_parser=source.strip())
    request = request_for(front, HARD_TOOLS, tool_choice=choice)
    schemas = {own["function"]["name"]: own["function"]["parameters"] for own in HARD_TOOLS}
    rng = random.Random(source)
    names = []
    for text in filter(None, (random_reply(front, request, rng) for _ in range(8))):
        _, _, calls = meaning(parsed(request.reply, [text]))
        assert calls or choice == "auto", text
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[name], format_checker=jsonschema.FormatChecker())
            names.append(name)
    assert "hard" in names or choice == "auto"


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TAGGED_UNION = {"anyOf": [object_of(k={"const": "a"}, v=TEXT), object_of(k={"const": "b"}, v={"type": "integer"})]}


@pytest.mark.parametrize(
    ("schema", "written", "read"),
    [
        ({"additionalProperties": TEXT}, {"PORT": "8080"}, {"PORT": "8080"}),
        (TAGGED_UNION, {"k": "b", "v": "42"}, {"k": "b", "v": 42}),
        (TAGGED_UNION, {"k": "a", "v": "42"}, None),
        (object_of(v={"enum": ["1", 2]}), {"v": "1"}, {"v": "1"}),
        (object_of(v={"anyOf": [TEXT, {"type": "array", "items": TEXT}]}), {"v": "[1, 2]"}, None),
        (object_of(v=TEXT), {"v": "a</arg></fn>b"}, None),
        (object_of(v={"items": TEXT, "type": "array"}), {"v": '["</arg></fn>"]'}, {"v": ["</arg></fn>"]}),
    ],
)
def test_bare_text_is_allowed_only_if_it_is_read_as_what_fits(schema, written, read):
    front = front_of(STYLES["xml"])
    request = request_for(front, [function_tool(parameters=schema, strict=True)], tool_choice="required")
    text = written_reply(STYLES["xml"], [("f", written)])
    assert allows(front, request, text) == (read is not None)
    if read is not None:
        assert meaning(parsed(request.reply, text))[2] == canonical([("f", read)])


def test_a_strict_tool_is_refused_for_what_bare_text_cannot_enforce():
    front = front_of(STYLES["xml"])
    overlapping = {"oneOf": [TEXT, SHORT]}
    assert request_for(front, [tool("f", a=overlapping)], tool_choice="required").sampling.grammar
    with pytest.raises(InvalidRequestError, match="cannot enforce oneOf"):
        request_for(front, [tool("f", strict=True, a=overlapping)])
    with pytest.raises(InvalidRequestError, match="cannot spell the property name 'a>b'"):
        request_for(front, [tool("f", strict=True, **{"a>b": TEXT})])


def test_tools_are_refused_if_no_format_can_be_found():
    with pytest.raises(InvalidRequestError, match=r"does not show how the model writes a call.*--tool-call-parser"):
        request_for(front_of(SILENT))
    assert request_for(front_of(SILENT), tool_choice="none").reply is None


@pytest.mark.parametrize("name", ["qwen3_xml", "openai", "gemma4", "glm45", "kimi_k2", "deepseek_v3", "minimax_m2"])
def test_a_named_parser_reads_its_own_format_and_the_templates(name):
    own = write_calls(FAMILIES[FAMILY_ALIASES.get(name, name)].calls[0], CALLS[:1])
    template = STYLES["json_in_tags"]
    expected = request_for(front_of(template, tool_call_parser=name)).reply
    for text in (own, written_reply(template, CALLS[:1])):
        assert meaning(parsed(expected, [text])) == ("", "", canonical(CALLS[:1]))


def test_parser_names():
    assert {*FAMILIES, *FAMILY_ALIASES} <= set(TOOL_PARSERS)
    assert set(REASONING_FAMILIES) <= set(REASONING_PARSERS)
    front = front_of(
        STYLES["xml"], tool_call_parser="minimax_m3", reasoning_parser="qwen3"
    )  # these follow the template
    assert request_for(front).reply == request_for(front_of(STYLES["xml"])).reply
    with pytest.raises(BadInputError, match="--tool-call-parser 'qwen3coder'; did you mean 'qwen3_coder'"):
        load_settings({"model": "m", "tool_call_parser": "qwen3coder"})


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (
            {"open": "<do>", "close": "</do>", "content": "json"},
            '<do>{"name": "write", "arguments": {"lines": 2}}</do>',
        ),
        ({"open": "<do>", "close": "</do>", "content": "python-call-list"}, "<do>[write(lines=2)]</do>"),
        (
            {
                "open_pattern": r"\s*<do (?P<name>[^>\n]+)>",
                "close_pattern": r"\s*</do>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<set (?P<key>\w+)>\s*(?P<value>.*?)\s*</set>"},
            },
            "<do write><set lines>2</set></do>",
        ),
    ],
)
def test_a_response_template_tells_what_the_chat_template_does_not(field, text):
    fields = {"tool_calls": field, "reasoning_content": {"open": "<hm>", "close": "</hm>"}, "content": {}}
    front = Front(replace(tokenizer_spec(SILENT), response_template={"start_anchor": "x", "fields": fields}))
    parts = parsed(request_for(front).reply, f"<hm>Hm.</hm>{text}")
    assert meaning(parts) == ("Hm.", "", canonical([("write", {"lines": 2})]))


@pytest.mark.parametrize("style", ["json_in_tags", "xml"])
def test_as_many_tools_as_the_limit_can_be_forced(style):
    front = front_of(STYLES[style])
    tools = [tool(f"tool_{index}", **{f"a{index}": TEXT, f"b{index}": {"type": "integer"}}) for index in range(1024)]
    request = request_for(front, tools, tool_choice="required")
    calls = [("tool_1023", {"a1023": "x", "b1023": 1}), ("tool_1", {"a1": "", "b1": -5})]
    assert allows_each_token(front, request, written_reply(STYLES[style], calls))


@pytest.mark.parametrize("style", ["json_in_tags", "xml", None])
def test_a_schema_of_500_optional_strings(style):
    front = front_of(STYLES[style or "xml"])
    wide = tool("f", required=[], **{f"field_{index}": TEXT for index in range(500)})
    arguments = {f"field_{index}": "x" for index in (0, 1, 250, 499)}
    if style:
        request = request_for(front, [wide], tool_choice="required")
        assert allows_each_token(front, request, written_reply(STYLES[style], [("f", arguments)]))
    else:
        request = front.request("?", guided_json=wide["function"]["parameters"])
        assert allows_each_token(front, request, json.dumps(arguments))


def test_a_schema_that_would_fail_in_mid_generation_is_refused():
    wide = {"properties": {f"field_{index}": TEXT for index in range(1025)}}
    with pytest.raises(InvalidRequestError, match="1025 optional properties, and the limit is 1024"):
        front_of(STYLES["xml"]).request("?", guided_json=wide)


def allows_each_token(front, request, text):
    """Computes a mask before each token, as a worker does, since some limits are met only then."""
    matcher = front.compiler.new_matcher(request.sampling.grammar)
    for token_id in front.tokenizer.encode(text).ids:
        assert matcher.compute_bitmask()[token_id // 8] >> token_id % 8 & 1, matcher.get_error()
        matcher.consume_token(token_id)
    return matcher.is_accepting()


@pytest.mark.parametrize(
    "idle", [{"propertyNames": {"type": "string"}}, {"format": "my-own"}, {"uniqueItems": False}, {"if": TEXT}]
)
def test_a_keyword_that_constrains_nothing_is_accepted(idle):
    front = front_of(STYLES["xml"])
    assert allows(front, front.request("?", guided_json={"properties": {"a": idle}}), '{"a": "b"}')
    assert request_for(front, [tool("f", strict=True, a=idle)]).sampling.grammar
