"""Runs seeded schedules of requests and faults against the controllers, with a fake clock and fake children."""

import argparse
import gc
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "testing"))

from support.simulation.runner import WORLDS, find_failures, replay

SEEDS_PER_TASK = 1000
PROGRESS_EVERY_S = 30
MOST_FAILURES_SHOWN = 20


def run_task(kind, seeds):
    gc.set_threshold(50_000)  # a run's objects are all garbage soon, so frequent collections find little
    began = time.process_time()
    counts = Counter()
    failures = [(seed, f"{type(error).__name__}: {error}") for seed, error in find_failures(kind, seeds, counts)]
    return counts, failures, time.process_time() - began


def simulate(kind, seeds, processes):
    """Prints what happened under these seeds. Returns whether they all passed."""
    tasks = [seeds[start : start + SEEDS_PER_TASK] for start in range(0, len(seeds), SEEDS_PER_TASK)]
    counts = Counter()
    failures = []
    num_done = 0
    processor_s = 0.0
    began = printed_at = time.monotonic()
    with ProcessPoolExecutor(processes) as pool:
        results = pool.map(run_task, [kind] * len(tasks), tasks)
        for task, (task_counts, task_failures, task_s) in zip(tasks, results, strict=True):
            counts.update(task_counts)
            for seed, cause in task_failures[: max(MOST_FAILURES_SHOWN - len(failures), 0)]:
                print(f"FAILED (--kind {kind} --replay {seed}) {cause:.300}", flush=True)
            failures += task_failures
            num_done += len(task)
            processor_s += task_s
            if time.monotonic() - printed_at > PROGRESS_EVERY_S:
                printed_at = time.monotonic()
                print(f"{num_done:,} of {len(seeds):,} in {printed_at - began:.0f} s", flush=True)
    for what, count in sorted(counts.items()):
        print(f"{count:>12,}  {what}")
    print(
        f"{kind}: {len(seeds):,} schedules, {len(failures):,} failed, in {time.monotonic() - began:.0f} s"
        f" ({1000 * processor_s / len(seeds):.2f} ms of processor time each)"
    )
    return not failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=WORLDS, default="cluster", help="which controller to run")
    parser.add_argument("--schedules", type=int, default=1_000_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one seed, and print its trace")
    options = parser.parse_args()
    if options.schedules < 1 or options.processes < 1:
        parser.error("--schedules and --processes must be at least 1")
    if options.replay is None:
        seeds = range(options.first_seed, options.first_seed + options.schedules)
        has_passed = simulate(options.kind, seeds, options.processes)
    else:
        trace, has_passed = replay(options.kind, options.replay)
        print("\n".join(trace))
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
