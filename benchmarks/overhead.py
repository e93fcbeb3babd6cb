"""Times the host's own work, with kernels that do none. A GPU would wait on anything slower than the targets.

    python benchmarks/overhead.py [--slack FACTOR]

All else is real: the scheduler, input preparation, the three processes, and SmolLM2's tokenizer.
"""

import argparse
import gc
import random
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent / "idle"))

import idle_worker

from continuo import Engine
from continuo.configs.settings import load_settings
from continuo.engine.checkpoint.fetch import fetch
from continuo.engine.orchestrator import process
from continuo.engine.worker.worker import Worker
from continuo.managers.control_messages import WorkerState
from continuo.managers.messages import Choice, Request, Sampling, Submit

RUNNING = 256
MAX_STEP_MS = 1.5
MIN_TOKENS_PER_SECOND = 50_000
SETTINGS = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "load_format": "dummy",
    "device": "cpu",
    "async_scheduling": True,
    "max_num_seqs": RUNNING,
    "max_num_batched_tokens": 8192,
    "kv_cache_tokens": RUNNING * 2048,
    "log_level": "error",
}


def jobs(count, seed):
    rng = random.Random(seed)
    return [
        (rng.choices(idle_worker.TOKEN_IDS, k=rng.randint(100, 1024)), rng.randint(100, 1024)) for _ in range(count)
    ]


def step_milliseconds():
    """Returns the time of each step with every row taken. Requests end and others are admitted all along."""
    idle_worker.install()
    settings = load_settings(SETTINGS)
    description, files = fetch(settings)
    worker = Worker(settings, description, WorkerState(files))
    for i, (prompt, count) in enumerate(jobs(4 * RUNNING, seed=0)):
        sampling = Sampling(seed=i, max_tokens=count, stop_token_ids=(2,))
        worker.handle(Submit([Request(prompt_token_ids=prompt, choices=[Choice(i)], sampling=sampling)]))
    gc.freeze()  # as the worker process does
    times = []
    running = 0
    while worker.has_work:
        began = time.perf_counter()
        report = worker.step()
        elapsed = time.perf_counter() - began
        if report:
            running = report.stats.running + len(report.finishes)
        if running == RUNNING:
            times.append(1000 * elapsed)
    return times


def tokens_per_second():
    process.ENTRY_MODULE = "idle_worker"
    with Engine(**SETTINGS) as engine:
        for seed in range(3):
            prompts, counts = zip(*jobs(4 * RUNNING, seed), strict=True)
            began = time.perf_counter()
            results = engine.generate(prompts, [{"max_tokens": count} for count in counts], use_tqdm=False)
            seconds = time.perf_counter() - began
            assert tuple(len(result.token_ids) for result in results) == counts
            assert all(result.text for result in results)
            yield sum(counts) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slack", type=float, default=1, help="fail only when a target is missed by this factor")
    slack = parser.parse_args().slack
    rate = statistics.median(tokens_per_second())
    times = step_milliseconds()
    mean = statistics.mean(times)
    worst = statistics.quantiles(times, n=100)[-1]
    print(f"A step with {RUNNING} running: {mean:.2f} ms on average (at most {MAX_STEP_MS}); 99% within {worst:.2f} ms")
    print(f"Through three processes to Engine.generate: {rate:,.0f} tokens/s (at least {MIN_TOKENS_PER_SECOND:,})")
    has_missed = mean > MAX_STEP_MS * slack or rate < MIN_TOKENS_PER_SECOND / slack
    return 1 if has_missed else 0


if __name__ == "__main__":
    sys.exit(main())
