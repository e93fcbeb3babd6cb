"""A child that stops halfway through a fetch while a certain file exists, and makes a second file to show it."""

import os
import sys
import time
from pathlib import Path


def stall_transfers(switch):
    from continuo.engine.tensor_rows import TensorRows

    write = TensorRows.write

    def stalling(rows, *piece):
        write(rows, *piece)
        while switch.exists():
            switch.with_suffix(".reached").touch()
            time.sleep(0.01)

    TensorRows.write = stalling


if __name__ == "__main__":
    from continuo.engine.orchestrator import child

    if sys.argv[1] == "worker":
        stall_transfers(Path(os.environ["TRANSFERS_STALL_WHILE"]))
    child.main()
