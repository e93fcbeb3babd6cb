"""The NEON kernels under qemu-user, behind the same interface as a library in this process.

The tensors that a call names are copied to memory that both processes share, and back once it has run.
"""

import ctypes
import mmap
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from continuo.kernels.cpu import library, ops

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
IS_AVAILABLE = all(map(shutil.which, (COMPILER, EMULATOR)))
FLAGS = ["-std=c++17", "-O2", "-pthread", "-ffp-contract=off", "-fno-math-errno", "-DCONTINUO_NEON"]
BASE, SIZE = 1 << 32, 1 << 28


class EmulatedLibrary:
    def __init__(self, folder):
        source, shared, runner = (
            Path(library.__file__).with_name("native") / "library.cpp",
            folder / "k.so",
            folder / "run",
        )
        subprocess.run(
            [COMPILER, *FLAGS, "-march=armv8.2-a+dotprod", "-shared", "-fPIC", source, "-o", shared], check=True
        )
        subprocess.run([COMPILER, Path(__file__).with_suffix(".cpp"), "-o", runner], check=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.truncate(SIZE)
            self._memory = mmap.mmap(file.fileno(), SIZE)
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        command = [EMULATOR, "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu", runner, shared, file.name]
        self._process = subprocess.Popen(
            [*command, str(BASE), str(SIZE)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self._lent, self._used = {}, 0

    def install(self, monkeypatch):
        monkeypatch.setattr(library, "load_library", lambda name: self)
        monkeypatch.setattr(ops, "_addresses", lambda *tensors: tuple(map(self._lend, tensors)))

    def close(self):
        self._process.communicate()

    def __getattr__(self, name):
        def call(*arguments):
            if "free" in name:  # finalisers run at any time, even in the middle of another call
                return None
            typed = list(zip(arguments, library._SIGNATURES[name[9:]][1:], strict=True))
            words = [self._word(argument) for argument, kind in typed if kind is not ctypes.c_float]
            reals = [argument for argument, kind in typed if kind is ctypes.c_float]
            self._process.stdin.write(
                struct.pack("32s12q2f", name.encode(), *(words + [0] * 12)[:12], *[*reals, 0, 0][:2])
            )
            (result,) = struct.unpack("q", self._process.stdout.read(8))
            if name in ("continuo_run", "continuo_pack", "continuo_pack_levels", "continuo_sample"):
                self._give_back()
            return ctypes.c_int(result).value if library._SIGNATURES[name[9:]][0] is ctypes.c_int else result

        return call

    def _word(self, argument):
        if isinstance(argument, ctypes.Structure | ctypes.Array):
            return self._copy_in(ctypes.addressof(argument), ctypes.sizeof(argument))
        return argument or 0

    def _copy_in(self, address, size):
        offset, self._used = self._used, self._used + size + -size % 64
        assert self._used <= SIZE
        ctypes.memmove(self._start + offset, address, size)
        return BASE + offset

    def _lend(self, tensor):
        key = tensor.data_ptr(), tensor.nbytes
        if key not in self._lent:
            self._lent[key] = self._copy_in(*key), tensor
        return self._lent[key][0]

    def _give_back(self):
        for (address, size), (lent_at, _) in self._lent.items():
            ctypes.memmove(address, self._start + lent_at - BASE, size)
        self._lent, self._used = {}, 0
