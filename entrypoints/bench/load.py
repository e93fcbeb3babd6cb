"""Sends jobs at a chosen rate or concurrency, and sums up how they went."""

import math
import random
import threading
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from tqdm import tqdm

from continuo.entrypoints.bench.client import Timing
from continuo.entrypoints.bench.workload import Job

LATENCIES = {
    "ttft": "Time to first token",
    "itl": "Inter-token latency",
    "tpot": "Time per output token",
    "e2el": "Whole request",
}


def run_load(
    send: Callable[[Job[Any]], Timing], jobs: Sequence[Job[Any]], concurrency: int | None, rate: float = math.inf
) -> list[Timing]:
    """Sends the jobs as a Poisson process. While `concurrency` requests are open, the next waits, untimed."""
    slots = threading.Semaphore(concurrency or len(jobs))
    rng = random.Random(0)
    timings: list[Timing] = []
    with tqdm(total=len(jobs), unit="request", delay=2, leave=False, disable=None) as progress:

        def client(job: Job[Any]) -> None:
            try:
                timings.append(send(job))
                progress.update()
            finally:
                slots.release()

        clients = []
        due = time.perf_counter()
        for job in jobs:
            time.sleep(max(0.0, due - time.perf_counter()))
            due += rng.expovariate(rate)
            slots.acquire()
            clients.append(threading.Thread(target=client, args=(job,), daemon=True))  # so that Ctrl-C need not wait
            clients[-1].start()
        for thread in clients:
            thread.join()
    return sorted(timings, key=lambda timing: timing.began)


def throughputs(seconds: float, requests: int, input_tokens: int, output_tokens: int) -> dict[str, float]:
    return {
        "duration": seconds,
        "completed": requests,
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": requests / seconds,
        "input_throughput": input_tokens / seconds,
        "output_throughput": output_tokens / seconds,
    }


def latencies_ms(timings: Sequence[Timing]) -> dict[str, list[float]]:
    done = [timing for timing in timings if not timing.error]
    streamed = [t for t in done if len(t.chunks) > 1 or t.output_tokens <= 1]  # or its first token came with its last
    seconds = {
        "ttft": [t.chunks[0] for t in streamed],
        "itl": [later - earlier for t in done for earlier, later in pairwise(t.chunks)],
        "tpot": [(t.seconds - t.chunks[0]) / (t.output_tokens - 1) for t in streamed if t.output_tokens > 1],
        "e2el": [t.seconds for t in done],
    }
    return {name: [1000 * value for value in values] for name, values in seconds.items() if values}


def summarize(timings: Sequence[Timing]) -> dict[str, Any]:
    done = [timing for timing in timings if not timing.error]
    seconds = max(t.began + t.seconds for t in timings) - timings[0].began
    input_tokens = sum(t.input_tokens for t in done)
    output_tokens = sum(t.output_tokens for t in done)
    summary: dict[str, Any] = throughputs(seconds, len(done), input_tokens, output_tokens)
    summary["failed"] = len(timings) - len(done)
    for name, values in latencies_ms(timings).items():
        percentiles = {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 95, 99)}
        summary[f"{name}_ms"] = {"mean": float(np.mean(values)), **percentiles, "max": max(values)}
    return summary


def caveats(timings: Sequence[Timing], jobs: Sequence[Job[Any]]) -> list[str]:
    """Returns whatever makes the figures hard to compare with another server's."""
    done = [timing for timing in timings if not timing.error]
    received = sum(t.output_tokens for t in done)
    asked = sum(job.max_tokens for job in jobs)
    found = []
    if len(done) == len(jobs) and received != asked:
        found.append(f"{asked:,} output tokens were asked for, and {received:,} came")
    if not all(t.has_usage for t in done):
        found.append("the server sent no usage, so chunks are counted as tokens")
    if any(len(t.chunks) == 1 and t.output_tokens > 1 for t in done):
        found.append("some replies came as one chunk, so they have no token latencies")
    return found
