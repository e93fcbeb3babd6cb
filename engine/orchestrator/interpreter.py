"""Starts a fresh interpreter, which finds the same packages as this one and never imports the user's script."""

import os
import subprocess
import sys
from pathlib import Path

from continuo.engine.working_folder import working_folder


def start_module(
    module: str,
    *arguments: str,
    stdout: int | None = None,
    stderr: int | None = None,
    variables: dict[str, str] | None = None,
) -> subprocess.Popen[bytes]:
    folder = working_folder()
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,  # its closing tells the child that we are gone
        stdout=stdout,
        stderr=stderr,
        cwd=folder,
        env=os.environ
        | {"CONTINUO_PARENT_PID": str(os.getpid())}
        | (variables or {})
        | {"PYTHONPATH": os.pathsep.join(_import_path(folder))},
        process_group=0,  # out of reach of the terminal's Ctrl-C
    )


def _import_path(folder: str) -> list[str]:
    """Ours, less the user's own folders, unless PYTHONPATH names them: a script there could shadow torch's imports."""

    def real(entry: str | Path) -> str:
        return os.path.realpath(Path(folder, entry))

    script = getattr(sys.modules.get("__main__"), "__file__", None)
    users = {real(Path(script).parent if script else ""), real("")}
    users -= {real(named) for named in os.environ.get("PYTHONPATH", "").split(os.pathsep) if named}
    return [
        entry or "."
        for entry in map(str, sys.path)
        if real(entry) not in users or Path(folder, entry, "continuo", "__init__.py").is_file()
    ]
