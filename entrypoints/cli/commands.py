"""What each command does. Heavy imports wait until a command runs, so that `--help` is instant."""

import argparse
import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import continuo
from continuo.configs.access import api_key
from continuo.configs.config_file import open_config
from continuo.configs.errors import InvalidRequestError
from continuo.configs.files import decode_text, encoding_of
from continuo.configs.hosting import Hosting, load_hosting
from continuo.configs.settings import load_settings
from continuo.configs.terminal import TextPrinter
from continuo.entrypoints.cli.flags import given_sampling, given_settings

if TYPE_CHECKING:
    from continuo.managers.outputs import Delta


def serve(args: argparse.Namespace) -> None:
    from continuo.engine.net import claim_port

    given = _read_settings(args)
    hosting = load_hosting(given)
    settings = hosting.settings if hosting else load_settings(given)
    api_key(settings.api_key)  # so that a bad one shows before anything loads
    if settings.orchestrator == "spmd" or (args.orchestrator is None and _is_torchruns_child()):
        settings = load_settings(given | {"orchestrator": "spmd"})
        if os.environ.get("RANK", "0") != "0":
            from continuo.engine.orchestrator.spmd import follow_server

            return follow_server(settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # an orderly exit stops the children first
    with claim_port(settings.host, settings.port) as listener:
        engine = None if hosting else continuo.AsyncEngine._in_background(settings)  # before the slow imports
        from continuo.entrypoints.hosting.catalog import Catalog

        catalog = Catalog.around(engine) if engine else Catalog.listed(cast("Hosting", hosting))
        with contextlib.closing(catalog):
            from continuo.entrypoints.http import server

            server.serve(catalog, listener)
    if any(thread.name == "continuo-load" for thread in threading.enumerate()):  # Python would wait for a download
        os._exit(0)


def generate(args: argparse.Namespace) -> None:
    text = decode_text(sys.stdin.buffer.read(), "standard input") if args.prompt == "-" else args.prompt
    given = _read_settings(args)
    if text == load_settings(given).model:
        raise ValueError("PROMPT is missing: the only argument is the model's name")
    if args.system and not args.chat:
        raise ValueError("--system needs --chat")
    with continuo.Engine(**given) as engine:
        prompt = [*_system_turn(args), {"role": "user", "content": text}] if args.chat else text
        _print_answer(engine.stream(prompt, given_sampling(args)))


def chat(args: argparse.Namespace) -> None:
    interactive = sys.stdin.isatty()
    with continuo.Engine(**given_settings(args)) as engine:
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 - gives `input` line editing and history
            print("Type a message. /clear starts over, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
        history = _system_turn(args)
        for line in _lines(interactive):
            if line == "/clear":
                history = _system_turn(args)
                continue
            turn = {"role": "user", "content": line}
            try:
                answer = _print_answer(engine.stream([*history, turn], given_sampling(args)))
                history += [turn, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:
                if not interactive:
                    raise
            except InvalidRequestError as error:
                if not interactive or error.code != "context_length_exceeded":
                    raise
                print(f"{error}. /clear starts over.", file=sys.stderr)


def batch(args: argparse.Namespace) -> None:
    from continuo.entrypoints.batch.runner import run_batch

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    run_batch(_read_settings(args), Path(args.input_file).expanduser(), Path(args.output_file).expanduser())


def bench_serve(args: argparse.Namespace) -> None:
    from continuo.entrypoints.bench import commands

    commands.serve(args)


def bench_throughput(args: argparse.Namespace) -> None:
    from continuo.entrypoints.bench import commands

    commands.throughput(args)


def _read_settings(args: argparse.Namespace) -> dict[str, Any]:
    """For a command that loads its settings more than once."""
    return given_settings(args) | {"config": open_config(args.config)}


def _is_torchruns_child() -> bool:
    """A server that one of torchrun's ranks has started inherits its variables, but is no rank."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    import psutil

    with contextlib.suppress(psutil.Error):
        return "TORCHELASTIC_RUN_ID" not in psutil.Process(os.getppid()).environ()
    return False


def _lines(interactive: bool) -> Iterable[str]:
    if not interactive:
        piped = cast("io.BufferedReader", sys.stdin.buffer)
        cast("io.TextIOWrapper", sys.stdin).reconfigure(encoding=encoding_of(piped.peek(4)), newline=None)
    try:
        while (line := input("> " if interactive else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line
    except EOFError:
        return
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8 text") from None


def _system_turn(args: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": args.system}] if args.system else []


def _print_answer(deltas: Iterable["Delta"]) -> str:
    texts = []
    answer, reasoning = TextPrinter(sys.stdout), TextPrinter(sys.stderr)
    try:
        for delta in deltas:
            reasoning.print(delta.reasoning)
            answer.print(delta.text)
            texts.append(delta.text)
    finally:
        answer.print("\n")
    return "".join(texts)
