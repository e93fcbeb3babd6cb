"""python -m support.compile_kernels 90: compiles each launch of a dry run for that chip, and prints them as JSON.

It is a process of its own because Triton chooses between compiling and interpreting when it is imported.
"""

import json
import sys

import numpy as np
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget

from continuo.engine.models.families import FAMILIES
from continuo.engine.worker.runner import runner, sampler
from support import model_configs
from support.dry_runs import meta_worker, submit
from support.model_configs import described, published

FEW_EXPERTS = published("qwen3_5_moe_text") | {"num_experts": 16}  # each takes long to quantise on meta tensors


class AbsentGPU:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def one_of_each_layer(model_config):
    """Drops the layers that repeat, which take long to load and launch the same kernels."""
    layers = list(dict.fromkeys(model_config.layers))
    for index, layer in enumerate(layers):
        if (owner := getattr(layer.mixer, "shares_cache_with", None)) is not None:
            mixer = replace(layer.mixer, shares_cache_with=layers.index(model_config.layers[owner]))
            layers[index] = replace(layer, mixer=mixer)
    return replace(model_config, layers=tuple(layers))


def main():
    triton.runtime.driver.set_active(AbsentGPU())
    run = triton.JITFunction.run
    compiled = {}

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        compiled[binary.hash] = binary

    triton.JITFunction.run = compile_only
    sampler.start_download = lambda samples: lambda: np.zeros(samples.shape, np.int32)
    runner.start_download = lambda vectors: lambda: np.zeros(vectors.shape, np.float32)
    # A model, its bits, whether it is deterministic, and whether a large batch follows a lone sequence.
    dry_runs = [(model_configs.LLAMA_3_1_8B, None, False, True), (FEW_EXPERTS, 4, False, False)]
    dry_runs += [(model_configs.GEMMA_2_2B, None, False, False), (published("mpnet"), None, True, False)]
    if "--every-tile" in sys.argv:
        each = [(model_configs.QWEN3_30B_A3B, None), *(run[:2] for run in dry_runs)]
        dry_runs = [(*model, deterministic, True) for model in each for deterministic in (False, True)]
    if "--every-family" in sys.argv:
        dry_runs += [(published(family), None, False, False) for family in FAMILIES]
    for config, bits, deterministic, has_many in dry_runs:
        # The sampler is slow to compile, and only the vocabulary changes it.
        worker = meta_worker(replace(one_of_each_layer(described(config)), vocab_size=128256), deterministic, bits=bits)
        batches = [range(1), range(1, 256)] if has_many else [range(1)]
        for sequence_ids in batches:
            submit(worker, sequence_ids)
            worker.step()
            worker.step()
    print(
        json.dumps(
            [
                {
                    "name": binary.name,
                    "cubin_bytes": len(binary.asm["cubin"]),
                    "shared_bytes": binary.metadata.shared,
                    "tensor_cores": any(op in binary.asm["ptx"] for op in ("mma.sync", "wgmma.mma_async")),
                }
                for binary in compiled.values()
            ]
        )
    )


if __name__ == "__main__":
    main()
