"""The Triton kernels, as far as they can be checked without a GPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from support.triton_checks import CHECKS

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # the most that one program may have
KERNELS = {"activate", "adjust", "attend", "embed", "linear", "merge_pieces", "norm", "pick", "rope_and_cache"}
KERNELS |= {"add_choices", "gather_rows", "group_pairs", "topk_router", "soft_cap"}
KERNELS |= {"add_splits", "attend_in_shares", "quantized_embed", "quantized_linear"}
KERNELS |= {"add", "causal_conv", "gate", "linear_attention"}
PRODUCTS = {"attend", "attend_in_shares", "linear", "quantized_linear"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about lanes that the kernels mask
# The interpreter cannot multiply bfloat16.
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", CHECKS)
def test_a_kernel_matches_the_reference_in_the_interpreter(name, dtype):
    CHECKS[name]("cpu", dtype)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("chips", "flags"),
    [
        ([90], []),
        *(pytest.param([80, 90], [flag], marks=pytest.mark.slow) for flag in ("--every-tile", "--every-family")),
    ],
    ids=str,
)
def test_every_kernel_compiles_in_bf16_at_real_shapes(chips, flags):
    def compile_for(chip):
        environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(Path(__file__).parents[2] / "testing")}
        command = [sys.executable, "-m", "support.compile_kernels", str(chip), *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(done.stdout)

    with ThreadPoolExecutor() as pool:
        for chip, binaries in zip(chips, pool.map(compile_for, chips), strict=True):
            assert {binary["name"] for binary in binaries} == KERNELS
            for binary in binaries:
                assert binary["cubin_bytes"] > 0
                assert binary["shared_bytes"] <= SHARED_MEMORY[chip], binary
                assert binary["tensor_cores"] == (binary["name"] in PRODUCTS), binary
