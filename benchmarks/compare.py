"""Compares the throughput of two OpenAI-compatible servers on the same requests, with `continuo bench`'s client.

    python benchmarks/compare.py --race NAME 'continuo serve MODEL --port {port}' 'llama-server ... --port {port}'

The servers take turns, each with the whole machine, so drift in its speed falls on both.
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
}


def tokens_per_second(server, name, turn):
    clients, workload, counted = WORKLOADS[name]
    seed = turn * len(WORKLOADS) + list(WORKLOADS).index(name)
    # A running service has seen its system prompt before, in every slot that it has.
    warm_ups, jobs = workload.jobs(TOKEN_IDS, seed, warm_ups=clients if workload.prefix_length else 0)
    checked(run_load(server.send, warm_ups, clients))
    return summarize(checked(run_load(server.send, jobs, clients)))[f"{counted}_throughput"]


def race(commands, workloads, rounds):
    """Returns, for each workload, our median rate, the peer's, and the median of the rounds' ratios."""
    rates = {name: ([], []) for name in workloads}
    for turn in range(rounds):
        for side, command in enumerate(commands):
            with launched(command) as server:
                for name in workloads:
                    rates[name][side].append(tokens_per_second(server, name, turn))
    return {
        name: [statistics.median(values) for values in (ours, peer, [a / b for a, b in zip(ours, peer, strict=True)])]
        for name, (ours, peer) in rates.items()
    }


def draw(results, peer_name, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.9), layout="constrained")
    workloads = list(next(iter(results.values())))
    for axes, name in zip(figure.subplots(1, len(workloads), squeeze=False)[0], workloads, strict=True):
        ours, peer, ratios = zip(*(figures[name] for figures in results.values()), strict=True)
        bars = axes.bar([i - 0.2 for i in range(len(ours))], ours, 0.4, color="#1f6feb", label="Continuo")
        axes.bar([i + 0.2 for i in range(len(peer))], peer, 0.4, color="#adb5bd", label=peer_name)
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios], padding=2)
        axes.set(title=name, xticks=range(len(results)), xticklabels=list(results), ymargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("tokens a second", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--race", nargs=3, action="append", required=True, metavar=("NAME", "OURS", "PEER"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--chart", metavar="FILE.svg")
    parser.add_argument("--peer-name", default="llama.cpp", help="for the chart")
    args = parser.parse_args()
    results = {}
    print("| Race | Workload | Ours, tokens/s | Peer, tokens/s | Ratio |\n|---|---|---|---|---|")
    for label, *commands in args.race:
        results[label] = race(commands, args.workloads, args.rounds)
        for name, (ours, peer, ratio) in results[label].items():
            print(f"| {label} | {name} | {ours:,.0f} | {peer:,.0f} | {ratio:.2f} |", flush=True)
    if args.chart:
        draw(results, args.peer_name, args.chart)


if __name__ == "__main__":
    main()
