import itertools
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from continuo.managers.chat.formats import TOOL_FORMATS
from continuo.managers.chat.reply_parser import ReplyParser
from continuo.managers.messages import ReplyFormat

THINK = ("<think>", "</think>")


def parse(chunks, tool_format="hermes", **fields):
    """Returns the parts, with neighbours of one kind joined."""
    parser = ReplyParser(ReplyFormat(tool_format=tool_format, tool_names=("f", "g"), **fields))
    parts = [part for chunk in chunks for part in parser.feed(chunk)] + parser.feed("", is_last=True)
    joined = []
    for kind, text in parts:
        if joined and kind != "call" and joined[-1][0] == kind:
            joined[-1] = (kind, joined[-1][1] + text)
        else:
            joined.append((kind, text))
    return joined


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
        ('<tool_call>{"name": "f", "arguments": {"a": 1', {}, [("call", "f"), ("arguments", '{"a": 1')]),
        (f"<tool_call>{CALL}</tool_call><tool_call>{CALL}", {"parallel_calls": False}, F),
        (f"<|python_tag|>{CALL}", {"tool_format": "llama3_json"}, F),
        ('\n{"name": "f", "parameters": {"a": 12}}; {"name": "g"}', {"tool_format": "llama3_json"}, F + G),
        (f'[TOOL_CALLS] [{CALL}, {{"name": "g", "arguments": {{}}, "id": "x"}}]', {"tool_format": "mistral"}, F + G),
        ('[TOOL_CALLS]f[CALL_ID]x1[ARGS]{"a": 12}[TOOL_CALLS]g[ARGS]', {"tool_format": "mistral_args"}, F + G),
        (f"<tool_call>{CALL}</tool_call>\n[1] Note", {}, [*F, ("text", "\n[1] Note")]),
        (f'<tool_call>{CALL}</tool_call>\n{{"name": "Ada"}}', {}, [*F, ("text", '\n{"name": "Ada"}')]),
        (f'<tool_call>{CALL}</tool_call><tool_call>{{"na', {"has_only_calls": True}, F),
        (f"<tool_call>[{CALL}]", {"tool_format": "granite"}, F),
        ("a <|tool_call|> b", {"tool_format": "granite", "hidden": ("<|tool_call|>",)}, [("text", "a  b")]),
        ("<think>\nHm.\n</think>\n\nYes. ", {"reasoning_tags": THINK}, [("reasoning", "Hm."), ("text", "Yes. ")]),
        (
            f"Hm</think><tool_call>{CALL}",
            {"reasoning_tags": THINK, "begins_reasoning": True},
            [("reasoning", "Hm"), *F],
        ),
        ("<think>a <tool_call> </thi", {"reasoning_tags": THINK}, [("reasoning", "a <tool_call> </thi")]),
    ],
)
def test_what_models_write(text, fields, expected):
    assert parse([text], **fields) == parse(text, **fields) == expected


@pytest.mark.parametrize(
    ("text", "tool_format"),
    [
        (" Say <think> or <tool_call> to begin <tool_", "hermes"),
        ('<tool_call>\n{"name": 5}\n</tool_call>\n', "hermes"),
        ('<tool_call>\n{"na', "hermes"),
        (' {"name": "Ada", "parameters": {"age": 36}} ', "llama3_json"),
        ('{"name": "f", "description": "a function"}', "llama3_json"),
        ("[TOOL_CALLS]is a marker", "mistral_args"),
    ],
)
def test_what_is_no_call_is_kept_whole(text, tool_format):
    assert parse(text, tool_format, reasoning_tags=THINK) == [("text", text)]


markers = sorted({marker for form in TOOL_FORMATS.values() for marker in form.markers} | set(THINK))
fragments = st.sampled_from([*markers, CALL, '{"name": "g"', ', "arguments": {', "<tool", *'{}[]"\\<,; \nf'])


@settings(max_examples=600)
@given(
    text=st.lists(fragments, max_size=14).map("".join),
    cuts=st.lists(st.integers(0, 120), max_size=6),
    tool_format=st.sampled_from([None, *TOOL_FORMATS]),
    begins=st.booleans(),
    hidden=st.sampled_from([(), ("</tool_call>", "[TOOL_CALLS]", "[ARGS]")]),
)
def test_any_chunking_gives_the_same_result(text, cuts, tool_format, begins, hidden):
    fields = {"tool_format": tool_format, "reasoning_tags": THINK, "begins_reasoning": begins, "hidden": hidden}
    chunks = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    assert parse([text], **fields) == parse(chunks, **fields) == parse(text, **fields)


values = st.recursive(st.integers() | st.text(max_size=5) | fragments, lambda inner: st.lists(inner, max_size=2))
calls = st.lists(
    st.tuples(st.sampled_from("fg"), st.dictionaries(fragments, values, max_size=2)), min_size=1, max_size=3
)


@given(calls=calls, tool_format=st.sampled_from(list(TOOL_FORMATS)))
@example(calls=[("f", {"code": "</tool_call> } \\"})], tool_format="hermes")
def test_written_calls_are_read_back(calls, tool_format):
    parts = parse(TOOL_FORMATS[tool_format].write(calls), tool_format)
    assert [(name, json.loads(text)) for (_, name), (_, text) in zip(parts[::2], parts[1::2], strict=True)] == calls
