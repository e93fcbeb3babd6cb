"""The AMX kernels, with that unit's instructions emulated. A processor that has it runs the other kernel tests on it."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

import support
from continuo.kernels.cpu import library
from continuo.kernels.cpu.ops import CpuOps
from support.checkpoints import make_checkpoint
from support.cpu_checks import check_linear, random_weight
from support.engines import answers, inline, largest_logprob_error, load_oracle, random_prompt

SUPPORTED = library.supported_instruction_sets()
pytestmark = pytest.mark.skipif(SUPPORTED[-1] not in ("avx512vnni", "avx512bf16"), reason="needs VNNI, and no AMX")


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    path = tmp_path_factory.mktemp("amx") / "emulator.so"
    source = Path(support.__path__[0], "amx_emulator.cpp")
    subprocess.run(["c++", "-O2", "-mfma", "-fno-strict-aliasing", "-shared", "-fPIC", source, "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture(autouse=True)
def _emulate(emulator, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(library, "supported_instruction_sets", lambda: (*SUPPORTED, "amx"))
    emulator.start()
    yield
    emulator.stop()
    assert emulator.count_products()


@pytest.mark.parametrize("name", ["bfloat16", "fp8", "fp8_32", "int8", "q4_k"])
def test_linear(name):
    check_linear("amx", name, [33, 7], 330, rows=70)


@pytest.mark.parametrize("name", ["int8", "int4", "int6", "mxfp4", "q8_0", "q4_1", "iq4_nl", "q4_k", "q5_k", "iq4_xs"])
def test_integer_products_have_the_bits_of_the_vector_kernels(name):
    weight = random_weight(name, 40, 2816)
    bias = torch.randn(40)
    x = torch.randn(37, 2816)
    backends = [CpuOps(torch.float32, 2, isa) for isa in ("amx", "avx512vnni")]
    assert torch.equal(*(ops.linear(x, ops.pack_matrix([weight], bias)) for ops in backends))


def test_a_whole_model_matches_transformers_in_any_batch(tmp_path):
    folder = make_checkpoint(tmp_path, dtype=torch.bfloat16)
    prompts = [random_prompt(40), random_prompt(3)]
    params = {"max_tokens": 4, "seed": 1, "logprobs": 2}
    with inline(folder, kernels="amx") as engine:
        results = engine.generate(prompts, params)
    assert max(largest_logprob_error(load_oracle(folder), result) for result in results) < 5e-3
    with inline(folder, kernels="amx", max_num_seqs=1, max_num_batched_tokens=7) as engine:
        assert answers(engine.generate(prompts, params)) == answers(results)
