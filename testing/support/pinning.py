"""Ways in which files change under a server."""

import os
import shutil

from continuo.engine.pinning import pins


def count_weights_as_large(monkeypatch):
    """Lowers the size limits, so that a tiny model's weights are only held open, as a real model's are."""
    monkeypatch.setattr(pins, "IN_MEMORY_BYTES", 50_000)
    monkeypatch.setattr(pins, "COPIED_BYTES", 0)


def write_into(path):
    """Turns the signs of a safetensors file's last float32 values, in place, and keeps its size and its times."""
    before = path.stat()
    content = bytearray(path.read_bytes())
    for index in range(len(content) - 1, len(content) - 256, -4):
        content[index] ^= 0x80
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def save_over(path):
    """Changes a file as `write_into` does, but through a new file that takes the old one's name."""
    new = shutil.copy(path, path.with_name("new"))
    write_into(new)
    new.replace(path)


def empty(folder):
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
