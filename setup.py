"""Builds the CPU kernels: one plain C library for each instruction set. Metadata is in pyproject.toml."""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

PACKAGE = Path("src/continuo")
NATIVE = PACKAGE / "kernels/cpu/native"
FLAGS = ["-std=c++17", "-O3", "-g0", "-pthread", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]
# Python's own flags include -fwrapv, which keeps gcc from simplifying index arithmetic in loops.
FLAGS += ["-fno-wrapv"]
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-DCONTINUO_AVX2", "-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = ["-DCONTINUO_AVX512", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512vnni"] = [*INSTRUCTION_SETS["avx512"], "-DCONTINUO_VNNI", "-mavx512vnni"]
elif platform.machine() in ("aarch64", "arm64"):
    INSTRUCTION_SETS["neon"] = ["-DCONTINUO_NEON", "-march=armv8.2-a+dotprod"]

for folder in ("configs", "engine", "entrypoints", "kernels", "managers"):
    if not (PACKAGE / folder).is_dir():
        raise SystemExit(
            f"{PACKAGE / folder} should be a symbolic link to ../../{folder}, or the package would be empty. "
            "Clone again with `git clone -c core.symlinks=true`."
        )


class BuildLibraries(build_ext):
    """The libraries are loaded by ctypes, so their names carry no Python version."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True

    def build_extension(self, ext: Extension) -> None:
        # All of them compile the same source, so each needs a folder of its own for the object file.
        builder = copy.copy(self)
        builder.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(builder, ext)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            f"continuo.kernels.cpu.libcontinuo_{name}",
            sources=[str(NATIVE / "library.cpp")],
            depends=sorted(str(header) for header in NATIVE.glob("*.h")),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            language="c++",
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
