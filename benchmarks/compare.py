"""Compares the throughput of two OpenAI-compatible servers on the same requests.

    python benchmarks/compare.py 'continuo serve MODEL --port {port}' 'llama-server -m MODEL.gguf --port {port}'

The servers take turns, each with the whole machine, so drift in its speed falls on both.
docs/performance.md has the method and the figures.
"""

import argparse
import contextlib
import http.client
import json
import random
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

Job = tuple[list[int], int]  # a prompt, and the number of tokens to generate


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: int
    prompt_lengths: tuple[int, int]
    output_lengths: tuple[int, int]
    shared_prefix: int = 0
    counts_prompts: bool = False

    def jobs(self, seed: str) -> tuple[list[Job], list[Job]]:
        """The untimed jobs that show each slot the shared prefix, and the timed ones."""
        rng = random.Random(seed)
        vocabulary = range(1000, 20000)
        prefix = rng.choices(vocabulary, k=self.shared_prefix)
        warm_up = [(prefix + rng.choices(vocabulary, k=8), 8) for _ in range(self.concurrency if prefix else 0)]
        return warm_up, [
            (prefix + rng.choices(vocabulary, k=rng.randint(*self.prompt_lengths)), rng.randint(*self.output_lengths))
            for _ in range(self.requests)
        ]


WORKLOADS = {
    "single": Workload(1, 3, (64, 64), (128, 128)),
    "batch": Workload(16, 32, (32, 192), (32, 128)),
    "agents": Workload(16, 32, (16, 48), (32, 64), shared_prefix=768),
    "prefill": Workload(1, 4, (1024, 1024), (1, 1), counts_prompts=True),
}


def generate(port: int, job: Job) -> None:
    prompt, wanted = job
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.0, "ignore_eos": True}
    body = {"prompt": prompt, "max_tokens": wanted, "stream": True, "stream_options": {"include_usage": True}}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=900)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | sampling), {"Content-Type": "application/json"})
        reply = connection.getresponse()
        if reply.status != 200:
            raise ConnectionError(f"status {reply.status}: {reply.read(300)!r}")
        events = [json.loads(line.removeprefix(b"data:")) for line in reply if line.startswith(b"data: {")]
    if (got := (events[-1].get("usage") or {}).get("completion_tokens")) != wanted:
        raise SystemExit(f"a request for {wanted} tokens returned {got}, so the run would not be fair")


@contextlib.contextmanager
def launched(command: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    arguments = [word.replace("{port}", str(port)) for word in shlex.split(command)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(arguments, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 600
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    generate(port, ([1000], 1))
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise SystemExit(f"{arguments[0]} did not start:\n{log.read()[-2000:].decode(errors='replace')}")
            yield port
        finally:
            server.terminate()


def throughput(port: int, workload: Workload, seed: str) -> float:
    warm_up, jobs = workload.jobs(seed)
    with ThreadPoolExecutor(workload.concurrency) as clients:
        list(clients.map(generate, [port] * len(warm_up), warm_up))
        began = time.perf_counter()
        list(clients.map(generate, [port] * len(jobs), jobs))
        seconds = time.perf_counter() - began
    return sum(len(prompt) if workload.counts_prompts else output for prompt, output in jobs) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ours", help="the command that starts Continuo; {port} is filled in")
    parser.add_argument("peer", help="the command that starts the other server")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    args = parser.parse_args()
    rates: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in args.workloads}
    for round_number in range(args.rounds):
        for side, command in enumerate([args.ours, args.peer]):
            with launched(command) as port:
                for name in rates:
                    rates[name][side].append(throughput(port, WORKLOADS[name], f"{name}/{round_number}"))
    print("| Workload | Ours, tokens/s | Peer, tokens/s | Ratio |\n|---|---|---|---|")
    for name, (ours, peer) in rates.items():
        ratio = statistics.median(a / b for a, b in zip(ours, peer, strict=True))
        print(f"| {name} | {statistics.median(ours):.0f} | {statistics.median(peer):.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
