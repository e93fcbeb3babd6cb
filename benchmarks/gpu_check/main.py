"""Checks and measures the CUDA back end, and ends with one table. `make gpu-check` runs it.

It needs no network, no install and no C++ build: it runs from the checkout, on random weights. Packages
that the machine lacks are taken from .wheels/, which `make gpu-wheels` fills beforehand. Each part is a
process of its own with a time limit, so a crash or a hang costs only that part.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TOTAL_SECONDS = 470
CHECKING = ("kernels", "layouts", "cache", "models", "families", "features")
# The parts that run together, and their share of the time. What they leave over goes to those after them.
STAGES = {CHECKING: 8, ("throughput",): 5, ("latency",): 4, ("transformers",): 2}
PARTS = [part for stage in STAGES for part in stage]


def unpack_missing_wheels(target: Path) -> None:
    for wheel in sorted((ROOT / ".wheels").glob("*.whl")):
        try:
            importlib.metadata.version(wheel.name.split("-")[0])
        except importlib.metadata.PackageNotFoundError:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(target)
    for name in ("msgspec", "zmq"):
        if not importlib.util.find_spec(name) and not (target / name).is_dir():
            raise SystemExit(f"{name} is missing: run `make gpu-wheels` where there is a network, and bring .wheels/")


def run_part(part: str, device: str, scratch: Path, seconds: float) -> list[list[str]]:
    """Runs a part and returns its rows: what was run, the result and the status. A failure keeps earlier rows."""
    report = scratch / f"{part}.jsonl"
    report.touch()
    paths = [ROOT / "src", ROOT / "testing", scratch / "wheels", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "CONTINUO_CACHE": str(scratch / "cache"),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRITON_INTERPRET": "1" if device == "cpu" else "0",
    }
    try:
        command = [sys.executable, HERE / "parts.py", part, device, report]
        code = subprocess.run(command, env=environment, timeout=seconds).returncode
        failure = f"exit code {code}; its output is above" if code else None
    except subprocess.TimeoutExpired:
        failure = f"stopped after {seconds:.0f} s"
    rows = [json.loads(line) for line in report.read_text().splitlines()]
    if failure:
        rows.append(["the rest", failure, "FAILED"])
    return [[part, *row] for row in rows]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu walks through at toy size")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    began = time.monotonic()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        unpack_missing_wheels(Path(folder) / "wheels")
        stages = [(parts, share) for stage, share in STAGES.items() if (parts := [p for p in stage if p in args.parts])]
        for index, (parts, share) in enumerate(stages):
            seconds = share / sum(later for _, later in stages[index:]) * (TOTAL_SECONDS - (time.monotonic() - began))
            print("==", *parts, flush=True)
            with ThreadPoolExecutor() as pool:
                running = [pool.submit(run_part, part, args.device, Path(folder), seconds) for part in parts]
            rows += [row for future in running for row in future.result()]
    table = [["Part", "What", "Result", "Status"], *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    print(f"\nFinished in {time.monotonic() - began:.0f} s, on {args.device}.\n")
    for row in table:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
    has_failed = any(row[-1] in ("FAILED", "MISSED") for row in rows)
    return 1 if has_failed else 0


if __name__ == "__main__":
    sys.exit(main())
