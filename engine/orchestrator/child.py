"""The entry point of a child process: python -m continuo.engine.orchestrator.child ROLE SERIAL [FOLDER]

Only the standard library is imported before the parent is being watched, so a child notices its
parent's death from its first moment, even in the middle of importing torch.
"""

import ctypes
import os
import select
import shutil
import signal
import sys
import threading
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def _exit_with_parent(folder: Path | None) -> None:
    # Standard input is a pipe that closes when the parent ends, unless a fork of the parent still holds it.
    parent = os.getppid()
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass
    if folder:
        for link in folder.glob("remove-*"):  # the parent's other folders
            shutil.rmtree(link.resolve(), ignore_errors=True)
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main() -> None:
    role, serial = sys.argv[1], int(sys.argv[2])
    folder = Path(sys.argv[3]) if sys.argv[3:] else None  # a child on another machine has none
    if role == "worker" and sys.platform == "linux":  # even if native code hangs; the detokenizer then tidies up
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # they are the parent's to act on
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    from continuo.engine.orchestrator.roles import run_role

    run_role(role, folder, serial)
    os._exit(1)  # a loop returns only on failure


if __name__ == "__main__":
    main()
