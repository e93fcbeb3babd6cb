"""The flags of `continuo bench`."""

import argparse
import json
import math
from pathlib import Path

from continuo.entrypoints.cli.flags import checked_type


def _parse_range(text: str) -> tuple[int, int]:
    least, colon, most = text.partition(":")
    return int(least), int(most if colon else least)


_COUNT = checked_type(int, "a whole number", lambda count: count >= 0)
_POSITIVE = checked_type(int, "a whole number of at least 1", lambda count: count >= 1)
_LENGTHS = checked_type(
    _parse_range, "a length of at least 1, or a range such as 32:256", lambda span: 1 <= span[0] <= span[1]
)
_RATE = checked_type(float, "a number above 0", lambda rate: rate > 0)
_OBJECT = checked_type(json.loads, "a JSON object", lambda value: isinstance(value, dict))


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workload").add_argument
    add("--num-prompts", type=_POSITIVE, default=64, metavar="N", help="Requests to time. Default: 64.")
    for side, what in (("input", "a prompt's own"), ("output", "an output's")):
        text = f"The number of {what} tokens, or a range to draw it from. Default: 128."
        add(f"--random-{side}-len", f"--{side}-len", type=_LENGTHS, default=(128, 128), metavar="N[:M]", help=text)
    add("--random-prefix-len", type=_COUNT, default=0, metavar="N", help="Tokens that all prompts begin with.")
    add("--num-warmups", type=_COUNT, default=1, metavar="N", help="Short untimed requests to begin with. Default: 1.")
    add("--seed", type=int, metavar="N", help="Of the prompts. Default: a new one, so that no cache knows them.")
    add("--ignore-eos", action=argparse.BooleanOptionalAction, default=True, help="Ask for outputs of full length.")
    add("--extra-body", type=_OBJECT, default={}, metavar="JSON", help="More request fields, such as temperature.")
    add("--output-json", type=Path, metavar="FILE", help="Save the results as JSON.")


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server and load").add_argument
    add("--base-url", default="http://127.0.0.1:8000", metavar="URL", help="Default: %(default)s.")
    add("--endpoint", default="/v1/completions", metavar="PATH", help="The default, or /v1/chat/completions.")
    add("--model", metavar="NAME", help="Default: the first that the server lists.")
    add("--api-key", metavar="KEY", help="Default: $CONTINUO_API_KEY or $VLLM_API_KEY.")
    add("--token-ids", action="store_true", help="Send token ids, for exact lengths, rather than words.")
    add("--request-rate", type=_RATE, default=math.inf, metavar="N", help="Requests a second. Default: all at once.")
    add("--max-concurrency", type=_POSITIVE, metavar="N", help="The most requests open at once. Default: no limit.")
    add("--plot", type=Path, metavar="FILE", help="Save a plot, as .png, .svg or .pdf.")
