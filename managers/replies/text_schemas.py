"""Turns a string's schema into a regular expression, for a format in which strings are bare text and not JSON."""

from continuo.managers.replies.lark import ANY_TEXT
from continuo.managers.structured.schemas import Schema

# Each matches only valid texts, though not every one.
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_LEAP_YEAR = "(?:19|20)(?:0[48]|[2468][048]|[13579][26])"
_DATE = f"(?:[12][0-9]{{3}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]{1,30}(?:-[A-Za-z0-9]{1,10}){0,2}"
_HOST = rf"{_LABEL}(?:\.{_LABEL}){{0,3}}"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_URI_PART = rf"(?:[A-Za-z0-9._~!$&'()*+,;=:@?\/-]|%{_HEX}{{2}})*"
_PERIOD = "(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:[0-9]+[WY]|[0-9]+M|[0-9]+D(?:T{_PERIOD})?|T{_PERIOD})",
    "email": rf"[A-Za-z0-9_+-]{{1,30}}(?:\.[A-Za-z0-9_+-]{{1,15}}){{0,2}}@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(?:(?::{_HEX}{{1,4}}){{7}}|(?::{_HEX}{{1,4}}){{0,3}}:(?::{_HEX}{{1,4}}){{1,3}})",
    "uri": rf"[a-z][a-z0-9+.-]*:(?:\/\/(?:{_HOST}(?::[0-9]{{1,5}})?)?(?:[\/?]{_URI_PART})?|[A-Za-z0-9]{_URI_PART})"
    rf"(?:#{_URI_PART})?",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
TEXT_KEYWORDS = frozenset({"type", "minLength", "maxLength", "pattern", "format"})


def text_expression(schema: Schema) -> str:
    """Returns a Lark terminal's expression for the strings that a schema's `TEXT_KEYWORDS` allow."""
    from llguidance import regex_to_lark  # here, so that a start-up does not pay for it

    parts = []
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        parts.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    if "pattern" in schema:
        parts.append(f"/{'|'.join(regex_to_lark(_unanchored(own), 'dw') for own in _branches(schema['pattern']))}/")
    if schema.get("format") in FORMAT_PATTERNS:
        parts.append(f"/{FORMAT_PATTERNS[schema['format']]}/")
    return f"({' & '.join(parts)})" if parts else ANY_TEXT


def _unanchored(branch: str) -> str:
    """Returns a regex for the whole of the texts in which JSON Schema would find `branch`."""
    start = "" if branch.startswith("^") else "(?s:.*)"
    num_backslashes = len(branch[:-1]) - len(branch[:-1].rstrip("\\"))
    is_ended = branch.endswith("$") and num_backslashes % 2 == 0
    inner = (branch[:-1] if is_ended else branch).removeprefix("^")
    return f"{start}(?:{inner}){'' if is_ended else '(?s:.*)'}"


def _branches(pattern: str) -> list[str]:
    """Splits a regex at each `|` that is outside groups and classes, since each side has its own anchors."""
    branches = [""]
    depth = 0
    is_escaped = is_in_class = False
    for char in pattern:
        if is_escaped or char == "\\":
            is_escaped = not is_escaped
        elif is_in_class or char == "[":
            is_in_class = char != "]"
        elif char in "()":
            depth += 1 if char == "(" else -1
        elif char == "|" and depth == 0:
            branches.append("")
            continue
        branches[-1] += char
    return branches
