"""Plugins that load at once, and misbehave on request."""

import ctypes
import os
import signal
import time
from pathlib import Path

from continuo.plugins import Plugin, TextDelta, Vector


class Parrot(Plugin):
    """Repeats the prompt, a word at a time. Some words make it misbehave."""

    category = "llm"

    def __init__(self, suffix: str = "", pause: float = 0.0, notes: Path | None = None):
        self.suffix = suffix
        self.pause = pause
        self.notes = notes

    def run(self, request):
        words = (request.prompt or request.messages[-1]["content"]).split()
        try:
            for number, word in enumerate(words):
                self.obey(word)
                time.sleep(self.pause)
                yield Vector([]) if word == "MISTYPE" else TextDelta(f"{word}{self.suffix} ", [number])
        except GeneratorExit:
            if self.notes:
                (self.notes / f"cancelled-{words[0]}").touch()
            if words[0] == "SULK":
                raise RuntimeError("a bug in its clean-up") from None
            raise
        yield TextDelta("", finish_reason="stop", prompt_tokens=len(words))

    def obey(self, word):
        if word == "REFUSE":
            raise ValueError("that word is refused")
        if word == "RAISE":
            raise RuntimeError("a bug in the plugin")
        if word == "DIE" or (word.endswith("ONCE") and not (self.notes / word).exists()):
            (self.notes / word).touch()
            time.sleep(0.1)  # so that what it has said arrives
            if word == "HANG_ONCE":
                time.sleep(1000)
            os.kill(os.getpid(), signal.SIGKILL)


class Lengths(Plugin):
    category = "embedding"

    def run(self, request):
        yield from (Vector([float(len(text)), 1.0], 1) for text in request.texts if text != "SKIP")


class Flood(Plugin):
    """Replies with 100 MB as fast as it may, and records how many pieces it has made."""

    category = "llm"

    def __init__(self, notes: Path):
        self.notes = notes

    def run(self, request):
        if request.prompt == "DIE":
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(1000):
            with (self.notes / f"flood-{request.prompt}").open("a") as tally:
                tally.write(".")
            yield TextDelta("a" * 100_000)


class Tardy(Parrot):
    def __init__(self, until: Path):
        super().__init__()
        while not until.exists():
            time.sleep(0.02)


class Hog(Parrot):
    """Holds the GIL in native code for good, once it has made a file."""

    def __init__(self, mark: Path):
        libc = ctypes.PyDLL(None)
        mark.touch()
        libc.sleep(1000)


class Buggy(Parrot):
    def __init__(self):
        int("not a number")


class Unloadable(Plugin):
    category = "tts"

    def __init__(self):
        raise OSError("the voice file is missing")

    def run(self, request):
        yield from ()


class Reciter(Plugin):
    """Replies with what its model's file held when it was loaded."""

    category = "llm"

    def __init__(self, model: Path):
        self.words = (model / "words.txt").read_text()

    def run(self, request):
        if request.prompt == "REFUSE":
            raise ValueError(f"there is nothing on that in {__file__}")
        if request.prompt == "RAISE":
            Path(__file__).with_name("absent").read_text()
        yield TextDelta(self.words, finish_reason="stop")
