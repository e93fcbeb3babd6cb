"""Starts, watches and stops the child processes."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ENTRY_MODULE = "continuo.engine.orchestrator.child"
ROLES = ("worker", "detokenizer")
_LONGEST_FOLDER = 80  # a socket's whole path must fit in 104 bytes on macOS, and 108 on Linux


class Children:
    def __init__(self) -> None:
        self.folder = _private_folder()
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def spawn(self) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())}
        for role in ROLES:
            self.processes[role] = subprocess.Popen(
                [sys.executable, "-P", "-m", ENTRY_MODULE, role, str(self.folder)],
                stdin=subprocess.PIPE,  # never written: its closing tells the child that we are gone
                env=environment,
                process_group=0,  # out of reach of the terminal's Ctrl-C
            )

    def first_death(self) -> str | None:
        for role, process in self.processes.items():
            if (code := process.poll()) is not None:
                how = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
                hint = "; it may have run out of memory" if code == -signal.SIGKILL else ""
                return f"the {role} process {how}{hint}"
        return None

    def stop(self) -> None:
        for process in self.processes.values():
            process.kill()  # children hold nothing that needs saving, and this works on a stopped one too
        for process in self.processes.values():
            process.wait()
            if process.stdin:
                process.stdin.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def _private_folder() -> Path:
    usual = tempfile.gettempdir()
    fits = usual.isascii() and len(usual) + len("/continuo-12345678") <= _LONGEST_FOLDER
    return Path(tempfile.mkdtemp(prefix="continuo-", dir=usual if fits else "/tmp"))


def _import_path() -> list[str]:
    """Ours, less the user's own folders: a script there named like a module that torch imports would be run."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    users = {os.path.realpath(Path(script).parent if script else ""), os.path.realpath("")}
    return [
        entry or "."
        for entry in map(str, sys.path)
        if os.path.realpath(entry) not in users or Path(entry, "continuo", "__init__.py").is_file()
    ]
