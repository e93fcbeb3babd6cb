"""The streaming parser, on what the models of known families write, and on any text at all."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from continuo.managers.chat.conversation import Conversation
from continuo.managers.replies.format import ANY_VALUE, ExpectedReply, Reasoning, ReplyFormat, ValueTypes
from continuo.managers.replies.known import FAMILIES
from continuo.managers.replies.parser import ReplyParser
from continuo.managers.replies.patterns import atoms, fill
from continuo.managers.replies.writer import write_calls
from support.prompting import Front, function_tool, user
from support.replies import canonical, meaning, parsed
from support.reply_styles import STYLES, tokenizer_spec

THINK = Reasoning("<think>", "</think>")
TOOLS = {"f": ValueTypes(properties={"s": ValueTypes(("string",))}), "g": ANY_VALUE}


def expected_reply(family="hermes", reasoning=None, **fields):
    own = FAMILIES[family] if isinstance(family, str) else family
    return ExpectedReply(format=replace(own, reasoning=own.reasoning or reasoning), tools=TOOLS, **fields)


def parse(chunks, is_cut=False, **fields):
    return parsed(expected_reply(**fields), chunks, is_cut)


F = [("call", "f"), ("arguments", '{"a": 12}')]
G = [("call", "g"), ("arguments", "{}")]
CALL = '{"name": "f", "arguments": {"a": 12}}'


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        (f'Sure.\n<tool_call>\n{{"name": "g"}}\n</tool_call>\n<tool_call>{CALL}', {}, [("text", "Sure."), *G, *F]),
        ('<tool_call>{"arguments": {"a": 12}, "name": "f"}</tool_call>\n', {}, F),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 12}"}</tool_call>', {}, F),
        ('<tool_call>{"name": "f", "arguments": {"a": 12}</tool_call>', {}, F),
        (f"A<tool_call>[{CALL}]</tool_call> B", {}, [("text", "A"), *F, ("text", "\nB")]),
        ('<tool_call>{"name": "f", "arguments": {"a": 1', {"is_cut": True}, [("call", "f"), ("arguments", '{"a": 1')]),
        (f"<tool_call>{CALL}</tool_call><tool_call>{CALL}", {"parallel_calls": False}, F),
        (f"<|python_tag|>{CALL}", {"family": "llama3_json"}, F),
        ('\n{"name": "f", "parameters": {"a": 12}}; {"name": "g"}', {"family": "llama3_json"}, F + G),
        (f'[TOOL_CALLS] [{CALL}, {{"name": "g", "arguments": {{}}, "id": "x"}}]', {"family": "mistral"}, F + G),
        ('[TOOL_CALLS]f[CALL_ID]x1[ARGS]{"a": 12}[TOOL_CALLS]g[ARGS]', {"family": "mistral"}, F + G),
        (f"<tool_call>{CALL}</tool_call>\n[1] Note", {}, [*F, ("text", "\n[1] Note")]),
        (f'<tool_call>{CALL}</tool_call>\n{{"name": "Ada"}}', {}, [*F, ("text", '\n{"name": "Ada"}')]),
        (f'<tool_call>{CALL}</tool_call><tool_call>{{"na', {"has_only_calls": True}, F),
        (f"<tool_call>[{CALL}]", {"family": "granite"}, F),
        ("a <|tool_call|> b", {"family": "granite", "hidden": ("<|tool_call|>",)}, [("text", "a  b")]),
        ("<think>\nHm.\n</think>\n\nYes. ", {"reasoning": THINK}, [("reasoning", "Hm."), ("text", "Yes. ")]),
        (
            f"Hm</think><tool_call>{CALL}",
            {"reasoning": THINK, "begins_reasoning": True},
            [("reasoning", "Hm"), *F],
        ),
        ("<think>a <tool_call> </thi", {"reasoning": THINK}, [("reasoning", "a <tool_call> </thi")]),
        (f"<think>Hm.\n<tool_call>{CALL}</tool_call>", {"reasoning": THINK}, [("reasoning", "Hm."), *F]),
        (f"<think>Hm.<tool_call>{CALL}</tool_call></think>\n", {"reasoning": THINK}, [("reasoning", "Hm."), *F]),
        (
            f"<think><tool_call>{CALL}</tool_call>? No.</think>Yes",
            {"reasoning": THINK},
            [("reasoning", f"<tool_call>{CALL}</tool_call>? No."), ("text", "Yes")],
        ),
        (
            '<think><tool_call>{"name": "</think>Yes',
            {"reasoning": THINK},
            [("reasoning", '<tool_call>{"name": "'), ("text", "Yes")],
        ),
        (f'<tool_call>\n{CALL}\n{{"name": "g"}}\n</tool_call>', {}, F + G),
        ('<tool_call>{"name": "f", "args": {"a": 12}}</tool_call>', {}, F),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", {"family": "openai"}, [("text", "{}")]),
        ('<|channel|>analysis to=functions.f code<|message|>{"a": 12}', {"family": "openai"}, F),
        (' to=functions.f<|channel|>analysis <|constrain|>json<|message|>{"a": 12}', {"family": "openai"}, F),
        ('<|channel|>commentary to=f<|channel|>commentary json<|message|>{"a": 12}', {"family": "openai"}, F),
        ("<|channel|>commentary to=functions.f", {"family": "openai", "is_cut": True}, []),
        (
            "<think><function=g><parameter=b>..</think><function=f><parameter=a>12</parameter></function>",
            {"family": "qwen3_coder", "reasoning": THINK},
            [("reasoning", "<function=g><parameter=b>.."), *F],
        ),
        (
            "<function=g><parameter=b>1</function></tool_call><function=f><parameter=a>12</parameter></function>",
            {"family": "qwen3_coder"},
            [("text", "<function=g><parameter=b>1</function></tool_call>"), *F],
        ),
        (
            '<function=g><parameter=b>["</parameter></function>"]</parameter></function>',
            {"family": "qwen3_coder"},
            [("call", "g"), ("arguments", '{"b": ["</parameter></function>"]}')],
        ),
        (
            '[g(b=(1,), c="""a"\nb""",)]',
            {"family": "pythonic"},
            [("call", "g"), ("arguments", r'{"b": [1], "c": "a\"\nb"}')],
        ),
        ("<tool_call>{'name': 'f', 'arguments': {'a': 12,}}</tool_call>", {}, F),
        (
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":12}',
            {"family": "openai"},
            [("reasoning", "Hm"), ("text", "Wait."), *F],
        ),
        ("<|channel|>analysis<|message|>Hm<|end|><|start|>", {"family": "openai"}, [("reasoning", "Hm")]),
        ("<function=f>\n<parameter=a>12</parameter></function>\n</tool_call>", {"family": "qwen3_coder"}, F),
        (
            "<tool_call><function=f><parameter=s>\n\n 1</parameter> \n\n</parameter></function></tool_call>",
            {"family": "qwen3_coder"},
            [("call", "f"), ("arguments", r'{"s": "\n 1</parameter> \n"}')],
        ),
        (
            r"""[f(s='it's (1), 2', a=None), g(b="\x41\ud83d\ude00\d", c={'k': [True]})]""",
            {"family": "pythonic"},
            [
                *[("call", "f"), ("arguments", '{"s": "it\'s (1), 2", "a": null}')],
                *[("call", "g"), ("arguments", r'{"b": "A😀\\d", "c": {"k": [true]}}')],
            ],
        ),
    ],
)
def test_what_models_write(text, fields, expected):
    assert parse([text], **fields) == parse(text, **fields) == expected


@pytest.mark.parametrize(
    ("text", "family"),
    [
        (" Say <think> or <tool_call> to begin <tool_", "hermes"),
        ('<tool_call>\n{"name": 5}\n</tool_call>\n', "hermes"),
        ('<tool_call>\n{"na', "hermes"),
        (' {"name": "Ada", "parameters": {"age": 36}} ', "llama3_json"),
        ('{"name": "f", "description": "a function"}', "llama3_json"),
        ("[TOOL_CALLS]is a marker", "mistral"),
        ('<tool_call>{"name": "f", "arguments": {"a": oops}}</tool_call>', "hermes"),
        ('<tool_call>{"name": "f", "arguments": {"a": 1', "hermes"),
        ('<tool_call>{"name": "f", "arguments": [1]}</tool_call>', "hermes"),
        ("<tool_call>\n<function=f>\n<parameter=s>\nnever closed\n</function>\n</tool_call>", "qwen3_coder"),
        ("<tool_call>f", "glm47"),
        ('<tool_call>{"name": "f", "arguments": {"s": "print("}")"}}</tool_call>', "hermes"),
        ('<tool_call>{"name": "f", "city": "Oslo"}</tool_call>', "hermes"),
        ("[f(1, 2)] and [h(a=1)]", "pythonic"),
        ('<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 2000, "hermes"),
    ],
)
def test_what_is_no_call_is_kept_whole(text, family):
    assert parse(text, family=family, reasoning=THINK) == [("text", text)]


def test_a_call_is_held_until_it_is_whole_unless_it_is_to_stream():
    start = '<tool_call>{"name": "f", "arguments": {"s": "ab'
    assert ReplyParser(expected_reply()).feed(start) == []
    assert ReplyParser(expected_reply(streams_calls=True)).feed(start) == [("call", "f"), ("arguments", '{"s": "ab')]


@pytest.mark.parametrize(
    ("piece", "family"),
    [
        ("<tool_call><function=f><parameter=s>", "qwen3_coder"),
        ('<tool_call>{"a": ["', "hermes"),
        ("[f(s='a' b", "pythonic"),
    ],
)
def test_no_text_is_read_twice(piece, family):
    """If each opener began a new try, this would run for hours."""
    assert parse([piece * 20_000], family=family) == [("text", piece * 20_000)]


def derived(style):
    chat = Conversation([user("?")], tools=[function_tool()])
    return Front(tokenizer_spec(STYLES[style])).request(chat).reply.format


@pytest.fixture(scope="module")
def formats():
    return FAMILIES | {style: derived(style) for style in STYLES} | {"none": ReplyFormat()}


SAMPLE = [("f", {"s": "a<\n", "n": [1, {"k": None}]}), ("g", {})]


def fragments_of(own):
    """Returns a strategy for pieces of a format's markup, whole and broken, and of calls in it."""
    patterns = [fill(text, {"{name}": "f", "{key}": "s", "{id}": "0"}) for text in own.patterns]
    calls = [write_calls(call, SAMPLE) for call in own.calls]
    cut_calls = [call[:length] for call in calls[:1] for length in range(5, len(call), 7)]
    small = [*(atom for text in patterns for atom in atoms(text)), *"{}[]()\"'\\<>,;:= \nf1", "\\ud83d", "<too"]
    groups = [[*patterns, THINK.opening, THINK.closing], calls, cut_calls, small]
    return st.one_of([st.sampled_from(group) for group in groups if group])


@pytest.mark.parametrize("name", [*FAMILIES, *STYLES, "none"])
def test_a_stream_and_a_whole_reply_agree_at_every_split(formats, name):
    own = formats[name]
    texts = st.lists(fragments_of(own), max_size=7).map("".join)

    @settings(max_examples=20)
    @given(texts, st.booleans(), st.booleans(), st.booleans(), st.booleans())
    def check(text, begins, streams, hides, is_cut):
        hidden = tuple(atom for pattern in own.patterns for atom in atoms(pattern) if hides and len(atom) > 8)
        expected = expected_reply(own, THINK, begins_reasoning=begins, streams_calls=streams, hidden=hidden)
        whole = parsed(expected, [text], is_cut)
        assert parsed(expected, text, is_cut) == whole  # a character at a time
        for at in range(1, len(text), max(1, len(text) // 12)):
            assert parsed(expected, [text[:at], text[at:]], is_cut) == whole

    check()
    for call in own.calls[:1]:
        text = write_calls(call, SAMPLE[: 1 if call.between is None else 2])
        results = {str(parsed(expected_reply(own), [text[:at], text[at:]])) for at in range(len(text))}
        assert len(results) == 1


texts = st.text(max_size=6) | st.sampled_from(["12", "null", "} \\", " a\n", "</tool_call>", "x'y\"z", "a, b=1)"])
values = st.recursive(
    st.integers() | st.booleans() | st.none() | st.floats(-1e30, 1e30),
    lambda inner: st.lists(inner | texts, max_size=2) | st.dictionaries(st.sampled_from("kl"), inner | texts),
    max_leaves=4,
)
arguments = st.fixed_dictionaries({}, optional={"s": texts, "v": values})


@settings(max_examples=300)
@given(family=st.sampled_from(list(FAMILIES)), listed=st.lists(arguments, min_size=1, max_size=2))
def test_written_calls_are_read_back(family, listed):
    for call in FAMILIES[family].calls:
        calls = list(zip(itertools.repeat("f"), listed[: 1 if call.between is None else 2]))
        assert meaning(parse([write_calls(call, calls)], family=family)) == ("", "", canonical(calls))
