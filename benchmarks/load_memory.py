"""Measures a worker's peak memory while it loads a checkpoint, over its memory once it has loaded. Linux only.

python benchmarks/load_memory.py MODEL [FLAGS OF continuo serve]

Both are counted from the process's size just before the load, and the peak includes pages of mapped files.
"""

import re
import sys
import time
from pathlib import Path

from continuo.configs.settings import load_settings
from continuo.engine.checkpoint.fetch import fetch
from continuo.engine.worker.builder import WorkerBuilder
from continuo.engine.worker.rank_group import SINGLE_RANK
from continuo.entrypoints.cli.flags import given_settings
from continuo.entrypoints.cli.main import parse_arguments
from continuo.managers.control_messages import DeviceAssignment


def megabytes(name):
    return int(re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def main():
    settings = load_settings(given_settings(parse_arguments(["serve", *sys.argv[1:]])[1]))
    description, files = fetch(settings)
    builder = WorkerBuilder(settings, description, DeviceAssignment(), SINGLE_RANK)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    began = time.perf_counter()
    models = builder.load(files)
    seconds = time.perf_counter() - began
    peak = megabytes("VmHWM") - before
    builder.platform.release_memory()
    loaded = megabytes("VmRSS") - before
    print(f"Loaded {loaded:.0f} MB in {seconds:.1f} s; {sum(models.sizes) / 1e6:.0f} MB was expected")
    print(f"Peak {peak:.0f} MB, {peak / loaded:.3f} times the loaded size")


if __name__ == "__main__":
    main()
