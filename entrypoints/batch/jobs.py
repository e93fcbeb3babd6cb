"""Reads a file in OpenAI's batch format. A bad line is a job too, whose result is an error."""

import hashlib
import io
import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.protocols.bodies import Json, parse_json
from continuo.entrypoints.protocols.routes import TRANSLATIONS

# A row's id has the format's version, and says which line it answers, by that line's content.
ROW_ID_PREFIX = "batch_req_v"
ROW_FORMAT_VERSION = 2
_UNDECODED = re.compile("[\udc80-\udcff]")


class Job(NamedTuple):
    """One line of the input."""

    id: str
    version_1_id: str  # which hashes the model's name too
    line_number: int
    text: str
    custom_id: Any
    problem: str | None  # why the line cannot be run

    def request(self) -> tuple[str, Json]:
        """Returns the URL and the body. It parses the line again, since parsed bodies are too large to keep."""
        line = parse_json(self.text, "the line")
        return line["url"], line["body"]


def read_jobs(path: Path, model: str) -> list[Job]:
    jobs = []
    first_lines: dict[str | int, int] = {}  # by custom_id
    repeats: Counter[str] = Counter()
    lines = list(_lines(path))
    _refuse_other_layouts(path, [text for _, text in lines])
    for number, text in lines:
        repeats[text] += 1
        row_id = _row_id(ROW_FORMAT_VERSION, text, repeats[text])
        version_1_id = _row_id(1, f"{model}\n{text}", repeats[text])
        custom_id = None
        problem = None
        try:
            if _UNDECODED.search(text):
                raise InvalidRequestError("it is not UTF-8 text; save the file as UTF-8")
            line = parse_json(text, "it")
            custom_id = _custom_id(line)
            first_line = first_lines.setdefault(custom_id, number)
            if first_line != number:
                raise InvalidRequestError(f"its custom_id is that of line {first_line}")
            _check_line(line)
        except InvalidRequestError as error:
            problem = str(error)
        jobs.append(Job(row_id, version_1_id, number, text, custom_id, problem))
    if not jobs:
        raise ValueError(f"{path} has no requests")
    return jobs


def _row_id(version: int, content: str, occurrence: int) -> str:
    digest = hashlib.sha256(content.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"{ROW_ID_PREFIX}{version}_{digest}_{occurrence}"


def _refuse_other_layouts(path: Path, lines: list[str]) -> None:
    """Refuses a file that is JSON but not JSON Lines, since its lines' own errors would miss the cause."""
    if not lines or not (lines[0].startswith("[") or lines[0] == "{"):
        return
    text = "\n".join(lines)
    try:
        first, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return
    if isinstance(first, dict):
        raise ValueError(f"{path} has a request over several lines; put each on one line, as `jq -c .` does")
    if end == len(text):
        raise ValueError(f"{path} is one JSON array; put each request on a line of its own, as `jq -c '.[]'` does")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4))
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            for number, line in enumerate(io.TextIOWrapper(file, encoding, errors), start=1):
                if text := line.strip().lstrip("\ufeff\x1a").strip():  # joined files have a mark where each began
                    yield number, text
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _custom_id(line: Json) -> str | int:
    custom_id = line.get("custom_id")
    if not isinstance(custom_id, str | int) or isinstance(custom_id, bool) or custom_id == "":
        raise InvalidRequestError("it needs a custom_id, as a string")
    return custom_id


def _check_line(line: Json) -> None:
    if str(line.get("method", "POST")).upper() != "POST":
        raise InvalidRequestError(f"its method must be POST, not {reprlib.repr(line['method'])}")
    if not isinstance(line.get("url"), str) or line["url"] not in TRANSLATIONS:
        raise InvalidRequestError(f"its url must be one of {', '.join(TRANSLATIONS)}")
    if not isinstance(line.get("body"), dict):
        raise InvalidRequestError("it needs a body, as an object")
