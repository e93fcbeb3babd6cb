"""Times the gaps between tokens under a stream of long prompts: split stages against two whole replicas.

Each worker has one thread, and on Linux a core of its own. Requests arrive at the same random moments in both runs.
"""

import argparse
import contextlib
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
from servers import MODEL, checked, continuo_command, launched, server_info

from continuo.entrypoints.bench.workload import Job

TOPOLOGIES = {"unsplit": ["--data-parallel-size", "2"], "split": ["--prefill-workers", "1", "--decode-workers", "1"]}


def pin(info):
    cores = sorted(os.sched_getaffinity(0))
    pids = {child["role"]: child["pid"] for child in info["processes"]}
    for worker, core in zip(info["workers"], cores, strict=False):
        for thread in psutil.Process(pids[worker["name"]]).threads():
            os.sched_setaffinity(thread.id, {core})


def run(server, jobs):
    def ask(job):
        time.sleep(max(began + job[0] - time.perf_counter(), 0))
        return server.send(job[1])

    began = time.perf_counter()
    with ThreadPoolExecutor(len(jobs)) as pool:
        return checked(list(pool.map(ask, jobs)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--load", type=float, default=0.7, help="the share of one core that the prompts alone take")
    args, flags = parser.parse_known_args()
    rng = random.Random(0)
    worst = {}
    first_job, *jobs = (
        Job(rng.choices(range(100, 20000), k=args.prompt_tokens), args.max_tokens) for _ in range(args.requests + 1)
    )
    moments = []
    for name, topology in TOPOLOGIES.items():
        with launched(continuo_command(args.model, "--threads", "1", *topology, *flags)) as server:
            with contextlib.suppress(AttributeError):
                pin(server_info(server.port))
            interval = server.send(Job(first_job.prompt, 1)).seconds / args.load
            if not moments:
                moments = sorted(rng.uniform(0, args.requests * interval) for _ in jobs)
                print(f"A prompt arrives every {interval:.1f} s on average")
            timings = run(server, list(zip(moments, jobs, strict=True)))
            stages = {worker["stage"]: worker for worker in server_info(server.port)["workers"]}
        gaps = [1000 * (after - before) for timing in timings for before, after in pairwise(timing.chunks)]
        worst[name] = statistics.quantiles(gaps, n=100)[-1]
        first = statistics.median(timing.chunks[0] for timing in timings)
        usual = statistics.median(gaps)
        print(f"{name}: gaps of {usual:.0f} ms, 99% within {worst[name]:.0f}; first token in {first:.1f} s")
    prefill_seconds = stages["prefill"]["compute_seconds_total"]
    decode_worker = stages["decode"]
    transfer_share = decode_worker["transfer_seconds_total"] / prefill_seconds
    share_with_waits = decode_worker["handover_seconds_total"] / prefill_seconds
    print(f"The 99th percentile is {worst['split'] / worst['unsplit']:.2f} of unsplit's (at most 0.5)")
    print(f"Transfers take {transfer_share:.1%} of the prompts' time (under 5%), {share_with_waits:.1%} with waits")
    has_missed = worst["split"] > worst["unsplit"] / 2 or transfer_share >= 0.05
    return 1 if has_missed or decode_worker["transfer_failures_total"] else 0


if __name__ == "__main__":
    sys.exit(main())
