"""Shows a benchmark's results: as text, as JSON and as a plot."""

import importlib.util
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from continuo.entrypoints.bench.client import Timing
from continuo.entrypoints.bench.load import LATENCIES, latencies_ms

REPORT_FORMAT_VERSION = 1


def check_outputs(json_path: Path | None, plot_path: Path | None = None) -> None:
    """Checks the output paths before the run, so that its results cannot be lost to a typing mistake."""
    for path in filter(None, (json_path, plot_path)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: it must be a file in a writable folder that exists")
    if plot_path and plot_path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, not be {plot_path}")
    if plot_path and not importlib.util.find_spec("matplotlib"):
        raise ValueError('--plot needs matplotlib: install the `plot` extra, as with pip install ".[plot]"')


def print_summary(summary: dict[str, Any]) -> None:
    failed = f", {summary['failed']} failed" if summary.get("failed") else ""
    print(f"Requests       {summary['completed']:10,}{summary['request_throughput']:12,.2f} a second{failed}")
    for side in ("input", "output"):
        label = f"{side.title()} tokens"
        print(f"{label:15}{summary[f'total_{side}_tokens']:10,}{summary[f'{side}_throughput']:12,.2f} a second")
    print(f"Duration       {summary['duration']:10,.2f} s")
    rows = {title: summary[f"{name}_ms"] for name, title in LATENCIES.items() if f"{name}_ms" in summary}
    if rows:
        print(f"\n{'Milliseconds':22}", *(f"{column:>9}" for column in summary["e2el_ms"]))
    for title, figures in rows.items():
        print(f"{title:22}", *(f"{value:9,.1f}" for value in figures.values()))
    for caveat in summary.get("caveats", ()):
        print(f"Warning: {caveat}.")


def write_json(path: Path, report: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format_version": REPORT_FORMAT_VERSION, **report}, indent=2) + "\n")


def write_plot(path: Path, title: str, timings: Sequence[Timing]) -> None:
    from matplotlib.figure import Figure

    latencies = latencies_ms(timings)
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    progress, *others = figure.subplots(1, 3)
    arrivals = sorted(
        (t.began - timings[0].began + at, t.output_tokens / len(t.chunks)) for t in timings for at in t.chunks
    )
    progress.plot([at for at, _ in arrivals], np.cumsum([tokens for _, tokens in arrivals]))
    progress.set(title="Output", xlabel="seconds", ylabel="tokens")
    for axes, name in zip(others, ("ttft", "itl"), strict=True):
        if name in latencies:
            axes.ecdf(latencies[name])
        axes.set(title=LATENCIES[name], xlabel="milliseconds", ylabel="share at or below")
        axes.grid(alpha=0.3)
    figure.savefig(path)
