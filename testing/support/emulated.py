"""The NEON kernels under qemu-user, behind the same interface as a library in this process.

The tensors that a call names are copied to memory that both processes share, and back once it has run.
Each keeps its place there until the next `install`, so that a recorded program can be replayed.
"""

import ctypes
import mmap
import shutil
import struct
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from continuo.kernels.cpu import arguments, library

COMPILER = "aarch64-linux-gnu-g++"
EMULATOR = "qemu-aarch64"
IS_AVAILABLE = all(map(shutil.which, (COMPILER, EMULATOR)))
FLAGS = ["-std=c++17", "-O2", "-pthread", "-ffp-contract=off", "-fno-math-errno", "-DCONTINUO_NEON"]
BASE = 1 << 32
SIZE = 1 << 28
WORDS = 5  # the most arguments that a function takes


class EmulatedLibrary:
    def __init__(self, folder):
        source = Path(library.__file__).with_name("native") / "library.cpp"
        shared = folder / "k.so"
        runner = folder / "run"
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

    def install(self, monkeypatch):
        self._shared = {}
        self._used = 0
        self.calls = Counter()
        monkeypatch.setattr(library, "load_library", lambda name: self)
        monkeypatch.setattr(arguments, "address", self._share)

    def close(self):
        self._process.communicate()

    def __getattr__(self, symbol):
        name = symbol.removeprefix("continuo_")

        def call(*arguments):
            if name.startswith("free"):  # finalisers run at any time, even in the middle of another call
                return None
            self.calls[name] += 1
            touches_tensors = name in ("run", "pack", "sample")
            if touches_tensors:
                self._update_copies()
            words = [self._word(argument) for argument in arguments]
            words += [0] * (WORDS - len(words))
            self._process.stdin.write(struct.pack(f"32s{WORDS}q", symbol.encode(), *words))
            (result,) = struct.unpack("q", self._process.stdout.read(8))
            if touches_tensors:
                self._update_tensors()
            return ctypes.c_int(result).value if library._SIGNATURES[name][0] is ctypes.c_int else result

        return call

    def _word(self, argument):
        if isinstance(argument, ctypes.Structure):
            return self._copy_in(ctypes.addressof(argument), ctypes.sizeof(argument))
        return argument or 0

    def _copy_in(self, address, size):
        offset = self._used
        self._used += size + -size % 64
        assert self._used <= SIZE
        ctypes.memmove(self._start + offset, address, size)
        return BASE + offset

    def _share(self, tensor):
        place = tensor.data_ptr(), tensor.nbytes
        if place not in self._shared:
            self._shared[place] = self._copy_in(*place), tensor
        return self._shared[place][0]

    def _copies(self):
        """Yields each shared tensor's address, its copy's address in this process, and its size."""
        for (address, size), (emulated_address, _) in self._shared.items():
            yield address, self._start + emulated_address - BASE, size

    def _update_copies(self):
        for address, copy, size in self._copies():
            ctypes.memmove(copy, address, size)

    def _update_tensors(self):
        # Views overlap, so a copy that the call left alone must not undo one that it wrote.
        written = [
            (address, copy, size)
            for address, copy, size in self._copies()
            if ctypes.string_at(address, size) != ctypes.string_at(copy, size)
        ]
        for address, copy, size in written:
            ctypes.memmove(address, copy, size)
