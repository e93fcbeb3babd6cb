"""Lets a command line be spelled as vLLM's and SGLang's are, with their flags that are not settings here."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from continuo.configs.peers.flags import PEER_FLAGS, as_flag
from continuo.configs.settings import setting_named

_PREFIX = "peer:"  # of the attributes in which argparse keeps these flags
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(=.*)?", re.DOTALL)
_OPTIMIZATION_LEVEL = re.compile(r"-O=?(\d)")
_SHORT_FLAGS = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpl": "--data-parallel-size-local",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-asc": "--api-server-count",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-dc": "--diffusion-config",
    "-O": "--optimization-level",
}


def respell(words: Sequence[str]) -> list[str]:
    """Returns the words with each flag in its long form, and with `-` for `_` in its name."""
    end = words.index("--") if "--" in words else len(words)
    return [*map(_respelled, words[:end]), *words[end:]]


def _respelled(word: str) -> str:
    if level := _OPTIMIZATION_LEVEL.fullmatch(word):
        return f"--optimization-level={level[1]}"
    flag = _FLAG.fullmatch(word)
    if not flag:
        return word
    name, keys, value = flag.groups("")
    bare_name = name.lstrip("-").replace("-", "_")
    if " " in value and not (setting_named(bare_name) or bare_name in PEER_FLAGS or name in _SHORT_FLAGS):
        return word  # argparse takes it for an operand, such as a prompt
    name = name.replace("_", "-") if name.startswith("--") else _SHORT_FLAGS.get(name, name)
    return name + keys + value


def add_peer_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """Adds the other engines' flags, and the dotted ones, that the words use. There are too many to add them all."""
    used = {(flag[1], flag[2]) for flag in map(_FLAG.fullmatch, words) if flag and flag[1].startswith("--")}
    added = set()
    for spelled, keys in sorted(used):
        name = spelled.removeprefix("--").replace("-", "_")
        flag = PEER_FLAGS.get(name.removeprefix("no_"))
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        if keys and (flag or setting_named(name)):
            parser.add_argument(spelled + keys, dest=_PREFIX + name + keys, **options)
        elif flag and flag.name not in added:
            added.add(flag.name)
            if flag.takes == "nothing":
                options["action"] = argparse.BooleanOptionalAction
            elif flag.takes == "several":
                options |= {"nargs": "+", "action": "extend"}
            parser.add_argument(as_flag(flag.name), dest=_PREFIX + flag.name, **options)


def given_peer_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the values of the flags that `add_peer_flags` added."""
    return {name.removeprefix(_PREFIX): value for name, value in vars(args).items() if name.startswith(_PREFIX)}
