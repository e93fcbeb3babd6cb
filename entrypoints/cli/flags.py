"""Makes command-line flags from the settings and the sampling parameters."""

import argparse
import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from continuo.configs.numbers import refuse_grouped_digits
from continuo.configs.peers.flags import as_flag
from continuo.configs.settings import SETTINGS
from continuo.entrypoints.cli.spellings import given_peer_flags

Value = TypeVar("Value")


def checked_type(
    parse: Callable[[str], Value], wanted: str, is_valid: Callable[[Value], bool] = lambda value: True
) -> Callable[[str], Value]:
    """Returns an argparse type whose error says what is `wanted`. It refuses a number such as 32.000."""

    def convert(text: str) -> Value:
        try:
            refuse_grouped_digits("the value", text, float)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        with contextlib.suppress(ValueError):
            value = parse(text)
            if is_valid(value):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return convert


_whole_number = checked_type(int, "a whole number")
_SAMPLING_FLAGS: dict[str, tuple[Callable[[str], Any], str]] = {
    "max_tokens": (_whole_number, "The most tokens in the answer. Default: until it ends or the context is full."),
    "min_tokens": (_whole_number, "The answer cannot end before this many tokens."),
    "temperature": (float, "0 always takes the likeliest token."),
    "top_k": (_whole_number, "Sample from this many of the likeliest tokens."),
    "top_p": (float, "Sample from the likeliest tokens that hold this much probability."),
    "min_p": (float, "Drop tokens less likely than this share of the likeliest."),
    "repetition_penalty": (float, "Above 1, discourages tokens in the prompt or the answer."),
    "presence_penalty": (float, "Discourages tokens that are in the answer."),
    "frequency_penalty": (float, "Discourages tokens by how often they are in the answer."),
    "logit_bias": (json.loads, "A JSON object from token id to bias."),
    "lora": (str, "The name of an adapter in --lora-modules."),
    "seed": (_whole_number, "The same seed gives the same answer."),
}


def add_setting_flags(parser: argparse.ArgumentParser, server: bool, has_seed: bool = False) -> None:
    """Adds a flag for each setting. `has_seed` says that the command has a --seed of its own."""
    parser.set_defaults(has_own_seed=has_seed)
    group = parser.add_argument_group("settings")
    group.add_argument("--config", metavar="FILE.yaml", help="Read settings from a file; flags override it.")
    for info in SETTINGS.values():
        if (info.server and not server) or (info.name == "seed" and has_seed):
            continue
        names = [as_flag(name) for name in (info.name, *info.aliases)]
        text = info.help if info.default in (None, (), msgspec.NODEFAULT) else f"{info.help} Default: {info.default}."
        if info.is_switch:
            group.add_argument(*names, action=argparse.BooleanOptionalAction, help=text)
        elif info.several:
            group.add_argument(*names, nargs="+", action="extend" if info.is_list else "store", help=text)
        else:
            choices = info.choices
            group.add_argument(*names, metavar="{" + ",".join(choices) + "}" if choices else None, help=text)
        if info.negated:
            opposite = f"The same as --no-{names[0][2:]}."
            group.add_argument(as_flag(info.negated), dest=info.name, action="store_const", const=False, help=opposite)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "Where one is not given, the model's own default applies.")
    for name, (kind, text) in _SAMPLING_FLAGS.items():
        group.add_argument(
            as_flag(name), type=kind, metavar={json.loads: "JSON", str: "NAME"}.get(kind, "N"), help=text
        )
    group.add_argument("--stop", action="append", metavar="TEXT", help="End the answer at this text. Repeatable.")
    group.add_argument("--ignore-eos", action="store_const", const=True, help="Go on past the end of the turn.")


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    settings = {name: value for name, value in vars(args).items() if name in SETTINGS or name == "config"}
    if args.has_own_seed:
        del settings["seed"]
    return settings | given_peer_flags(args)


def given_sampling(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in (*_SAMPLING_FLAGS, "stop", "ignore_eos")}
