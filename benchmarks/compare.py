"""Compares the throughput of OpenAI-compatible servers on the same requests, with `continuo bench`'s client.

    python benchmarks/compare.py 'continuo serve MODEL --port {port}' 'llama-server ... --port {port}'

The servers take turns, each with the whole machine, so drift in its speed falls on all.
docs/performance.md has the method and the figures.
"""

import argparse
import statistics

from servers import checked, launched

from continuo.entrypoints.bench.load import run_load, summarize
from continuo.entrypoints.bench.workload import TOKEN_IDS, Workload

WORKLOADS = {  # the clients, the requests, and the tokens that count
    "single": (1, Workload(3, (64, 64), (128, 128)), "output"),
    "batch": (16, Workload(32, (32, 192), (32, 128)), "output"),
    "agents": (16, Workload(32, (16, 48), (32, 64), prefix_length=768), "output"),
    "prefill": (1, Workload(4, (1024, 1024), (1, 1)), "input"),
    "long": (1, Workload(1, (7168, 7168), (1, 1)), "input"),
    "deep": (1, Workload(3, (4, 4), (128, 128), prefix_length=7168), "output"),
}


def tokens_per_second(server, name, turn, is_short):
    clients, workload, counted = WORKLOADS[name]
    seed = turn * len(WORKLOADS) + list(WORKLOADS).index(name)
    # A running service has seen its system prompt before, in every slot that it has.
    warm_ups, jobs = workload.jobs(TOKEN_IDS, seed, warm_ups=clients if workload.prefix_length else 0)
    checked(run_load(server.send, warm_ups, clients))
    timings = run_load(server.send, jobs[:clients] if is_short else jobs, clients)
    return summarize(checked(timings))[f"{counted}_throughput"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ours")
    parser.add_argument("peers", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:4])
    parser.add_argument("--short", action="store_true", help="one request for each client, for larger models")
    args = parser.parse_args()
    commands = [args.ours, *args.peers]
    rates = {name: [[] for _ in commands] for name in args.workloads}
    for turn in range(args.rounds):
        for side, command in enumerate(commands):
            with launched(command) as server:
                for name in args.workloads:
                    rates[name][side].append(tokens_per_second(server, name, turn, args.short))
    print("| Workload | Tokens/s: ours, and each peer's | Ours over the best peer's |\n|---|---|---|")
    for name, by_side in rates.items():
        medians = ", ".join(f"{statistics.median(values):.1f}" for values in by_side)
        ratio = statistics.median(ours / max(peers) for ours, *peers in zip(*by_side, strict=True))
        print(f"| {name} | {medians} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
