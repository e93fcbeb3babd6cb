"""How kernels are launched: their tile sizes, and their overlap with the kernel before them.

A decode step is hundreds of kernels of a few microseconds each. From compute capability 9.0, one launched with
`launch_pdl=starts_early()` is set up while the one before it runs. It must then call `wait_for_inputs` before it
writes anything, or reads anything but weights and the batch.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        sizes = {"BLOCK_M": self.rows, "BLOCK_N": self.columns}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages, "launch_pdl": starts_early()}


@functools.cache
def starts_early() -> bool:
    return bool(COMPILED and cuda_capability_geq(9, 0))


@triton.jit
def wait_for_inputs() -> None:
    if COMPILED and cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()
