"""Tries each new grammar in a process of its own, before a request with it is accepted.

Some grammars take llguidance minutes, or overflow its stack, and a thread can be neither stopped nor survived.
The process starts with the first grammar. It reads a line of JSON and answers with one, and ends with its input.
"""

import contextlib
import functools
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec

from continuo.configs.limits import MAX_GRAMMAR_SECONDS
from continuo.configs.model import ModelDescription
from continuo.configs.settings import EngineSettings
from continuo.engine.orchestrator.interpreter import start_module
from continuo.engine.threads import in_background
from continuo.engine.worker.grammars import CACHED_GRAMMARS, GrammarCompiler

_STACK_BYTES = 1 << 20  # less than any of the worker's threads has, so what passes here fits there
_MEMORY_BYTES = 4 << 30


class GrammarChecker:
    def __init__(self, model: ModelDescription, settings: EngineSettings | None = None) -> None:
        self._model = model
        self._process: subprocess.Popen[bytes] | None = None
        self._asking = threading.Lock()
        self._fault_of = functools.lru_cache(CACHED_GRAMMARS)(self._ask)

    def submit(self, grammar: str) -> Future[str]:
        """Returns a future of why the grammar does not compile, which is empty if it does."""
        return in_background(lambda: self._fault_of(grammar))

    def processes(self) -> list[dict[str, Any]]:
        return []

    def check(self, grammar: str) -> None:
        """Raises a `ValueError` for a bad one. Safe from several threads."""
        if fault := self._fault_of(grammar):
            raise ValueError(fault)

    def close(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()

    def _ask(self, grammar: str) -> str:
        with self._asking:
            if self._process and self._process.poll() is not None:
                self._process = None
            lines: list[object] = [(grammar, MAX_GRAMMAR_SECONDS)]
            if self._process is None:
                self._process = start_module(__name__, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
                lines.insert(0, self._model)
            process = self._process
            assert process.stdin
            assert process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(msgspec.json.Encoder().encode_lines(lines))
                    process.stdin.flush()
                answer = process.stdout.readline()
            except BaseException:  # after Ctrl-C, the next grammar would get this one's answer
                self.close()
                raise
            return msgspec.json.decode(answer, type=str) if answer else _cause_of_death(process.wait())


class InProcessGrammarChecker:
    """Checks grammars for SPMD, which has no child process. There the grammars are the trainer's own."""

    def __init__(self, model: ModelDescription) -> None:
        self._compiler = GrammarCompiler(model)

    def submit(self, grammar: str) -> Future[str]:
        """Like `GrammarChecker.submit`, but the future is done when it returns."""
        fault = Future[str]()
        fault.set_result(str(self._compiler.compile(grammar).exception() or ""))
        return fault

    def processes(self) -> list[dict[str, Any]]:
        return []

    def close(self) -> None:
        pass


def check_in_this_process(model: ModelDescription) -> Callable[[str], None]:
    """For SPMD, which has no child process. There the grammars are the trainer's own."""
    compiler = GrammarCompiler(model)

    def check(grammar: str) -> None:
        compiler.compile(grammar).result()

    return check


def _cause_of_death(code: int) -> str:
    if code == -signal.SIGPROF:
        return f"it takes more than {MAX_GRAMMAR_SECONDS:g} s to compile"
    if -code in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return "it is too deep or too large to compile"
    raise ValueError(f"the process that checks grammars ended with code {code}; try again")  # and is not remembered


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # it may be lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    compiler = GrammarCompiler(msgspec.json.decode(sys.stdin.buffer.readline(), type=ModelDescription))
    thread = ThreadPoolExecutor(1)
    thread.submit(compiler.new_matcher, 'start: "a"').exception()  # reading the tokenizer is no grammar's time
    for line in sys.stdin.buffer:
        grammar, seconds = msgspec.json.decode(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # processor time, so that a busy machine refuses no more
        fault = thread.submit(compiler.new_matcher, grammar).exception()
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(msgspec.json.encode(str(fault or "")) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
