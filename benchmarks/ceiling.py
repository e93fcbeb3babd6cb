"""Holds one request's speed against the machine's ceilings: python benchmarks/ceiling.py MODEL

Output tokens are bound by reading the weights, and prompts by arithmetic. A shared machine's speed drifts, so a round
measures the ceilings just before and just after the engine, and each share is the median of the rounds'.
"""

import argparse
import random
import re
import shlex
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from continuo import Engine
from continuo.kernels.cpu.ops import CpuOps

PROMPT_TOKENS = 512
OUTPUT_TOKENS = 32


def record_matrices():
    """Returns a list that gains each matrix that is packed from now on."""
    matrices = []
    pack = CpuOps.pack_matrix

    def pack_and_record(*arguments, **options):
        matrices.append(pack(*arguments, **options))
        return matrices[-1]

    CpuOps.pack_matrix = pack_and_record
    return matrices


def ceilings(command):
    """Returns bytes a second, and float32 operations a second."""
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [1e9 * float(re.search(rf"([\d.]+) {unit}", text)[1]) for unit in ("GB/s", "GFLOP/s")]


def rates(engine, rng):
    """Returns output tokens a second, and prompt tokens a second."""
    params = {"max_tokens": OUTPUT_TOKENS + 1, "ignore_eos": True}
    times = [time.perf_counter() for _ in engine.stream([rng.randrange(1000, 20000)], params)]
    began = time.perf_counter()
    engine.generate([rng.choices(range(1000, 20000), k=PROMPT_TOKENS)], {"max_tokens": 1}, use_tqdm=False)
    return OUTPUT_TOKENS / (times[-1] - times[0]), PROMPT_TOKENS / (time.perf_counter() - began)


def measure(args, probe, matrices, quantization):
    matrices.clear()
    rng = random.Random(0)
    with Engine(args.model, quantization=quantization, orchestrator="inline", log_level="error") as engine:
        size = sum(piece.panels.nbytes for matrix in matrices for piece in matrix.pieces)
        # A prompt's tokens pass through neither table, nor through the last layer's last three products.
        operations = sum(2 * matrix.outputs * matrix.inputs for matrix in in_layers(matrices)[:-3])
        rounds = []
        after = ceilings(probe)
        for _ in range(args.rounds):
            before = after
            outputs, prompts = rates(engine, rng)
            after = ceilings(probe)
            bandwidth, arithmetic = map(statistics.mean, zip(before, after, strict=True))
            rounds.append((bandwidth, outputs * size / bandwidth, arithmetic, prompts * operations / arithmetic))
    bandwidth, read_share, arithmetic, arithmetic_share = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{quantization or '16-bit':7}{size / 1e6:6.0f} MB: "
        f"outputs reach {read_share:.0%} of {bandwidth / 1e9:.0f} GB/s, "
        f"and prompts {arithmetic_share:.0%} of {arithmetic / 1e9:.0f} GFLOP/s",
        flush=True,
    )


def in_layers(matrices):
    largest = max(matrix.outputs for matrix in matrices)  # the vocabulary
    return [matrix for matrix in matrices if matrix.outputs != largest]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a dense model whose head is tied to its embedding")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--probe", type=shlex.split, help="a command that prints GB/s and GFLOP/s. Default: ceiling.c")
    args = parser.parse_args()
    matrices = record_matrices()
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "ceiling")
        source = Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", source, "-o", built], check=True
        )
        for quantization in (None, "int8", "int4"):
            measure(args, args.probe or [built], matrices, quantization)


if __name__ == "__main__":
    main()
