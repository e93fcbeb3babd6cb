"""The grammar checker's loop: receive a grammar, compile it within limits, send the result."""

import contextlib
import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from continuo.engine.orchestrator.parent_link import HeartbeatSender, ParentLink
from continuo.engine.worker.grammars import GrammarCompiler
from continuo.managers.cluster.grammar_messages import CheckGrammar, GrammarChecked
from continuo.managers.control_messages import Ready

_STACK_BYTES = 1 << 20  # less than any of the worker's threads has, so what passes here fits there
_MEMORY_BYTES = 4 << 30


def run_grammar_checker(link: ParentLink) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # llguidance's panics may quote a user's grammar
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # it may be lower already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    compiler = GrammarCompiler(link.inbox.receive().model)
    heartbeat = link.start_heartbeat(progress=lambda: int(10 * time.process_time()))
    threading.stack_size(_STACK_BYTES)
    ThreadPoolExecutor(1).submit(_check_grammars, link, heartbeat, compiler).result()  # for that stack


def _check_grammars(link: ParentLink, heartbeat: HeartbeatSender, compiler: GrammarCompiler) -> None:
    _fault_of(compiler, 'start: "a"')  # reading the tokenizer is no grammar's time
    link.announce_ready(Ready())
    while True:
        heartbeat.wait_for(link.inbox)
        check: CheckGrammar = link.inbox.receive()
        signal.setitimer(signal.ITIMER_PROF, check.seconds)  # processor time, so that a busy machine refuses no more
        fault = _fault_of(compiler, check.grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        link.control.send(GrammarChecked(fault))


def _fault_of(compiler: GrammarCompiler, grammar: str) -> str:
    try:
        compiler.new_matcher(grammar)
    except BaseException as error:  # a panic in llguidance is no `Exception`
        return str(error) or repr(error)
    return ""
