"""Finds stop strings in streamed text, and holds back whatever may turn out to begin one."""


class StopMatcher:
    """Matches one sequence's stop strings.

    A stop matches in the text that the caller sees, and also in that text with its hidden tokens put back.
    Only a possible beginning of a stop is kept, so the cost of a token does not grow with the text.
    """

    def __init__(self, stops: tuple[str, ...], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""  # visible text that has not been released
        self._tail = ""  # the end of the text, hidden tokens included
        self._tail_visible = b""  # 1 for each visible character of the tail, else 0
        # How much of each stop the two texts end with. It grows no faster than they do, so no text is searched twice.
        self._begun_in_tail = self._begun_in_held = [0] * len(stops)

    def feed(self, text: str, hidden: bool, may_stop: bool) -> tuple[str, str | None]:
        """Returns the text that is safe to release, and the stop that was met, if any."""
        visible = "" if hidden else text
        self._held += visible
        self._tail += text
        self._tail_visible += (b"\0" if hidden else b"\1") * len(text)
        if may_stop and (matches := self._matches(len(visible), len(text))):
            start, end, stop = min(matches)
            return self._held[: end if self._include_stop else start], stop
        self._begun_in_tail = self._begun(self._tail, self._begun_in_tail, len(text))
        if self._held == self._tail:
            self._begun_in_held = self._begun_in_tail
        else:
            self._begun_in_held = self._begun(self._held, self._begun_in_held, len(visible))
        start = len(self._tail) - max(self._begun_in_tail)
        self._tail = self._tail[start:]
        self._tail_visible = self._tail_visible[start:]
        safe = min(self._place_in_held(0), len(self._held) - max(self._begun_in_held))
        released = self._held[:safe]
        self._held = self._held[safe:]
        return released, None

    def finish(self, may_stop: bool) -> tuple[str, str | None]:
        """Like `feed`, for the end of the text."""
        return self.flush(), None

    def flush(self) -> str:
        """Returns the text that was held back."""
        released = self._held
        self._held = ""
        return released

    def _matches(self, new_visible: int, new: int) -> list[tuple[int, int, str]]:
        """Returns each stop that ends in the new text, after its start and end in the held text."""
        matches = []
        for stop in self._stops:
            at = _find_new(self._held, stop, new_visible)
            if at >= 0:
                matches.append((at, at + len(stop), stop))
            at = _find_new(self._tail, stop, new)
            if at >= 0:
                matches.append((self._place_in_held(at), self._place_in_held(at + len(stop)), stop))
        return matches

    def _place_in_held(self, place_in_tail: int) -> int:
        return len(self._held) - self._tail_visible.count(1, place_in_tail)

    def _begun(self, text: str, before: list[int], new_chars: int) -> list[int]:
        """Returns, for each stop, the length of the longest suffix of `text` that is a prefix of it."""
        lengths = []
        for stop, length in zip(self._stops, before, strict=True):
            at = text.find(stop[0], max(0, len(text) - min(length + new_chars, len(stop) - 1)))
            while at >= 0 and not stop.startswith(text[at:]):
                at = text.find(stop[0], at + 1)
            lengths.append(len(text) - at if at >= 0 else 0)
        return lengths


def _find_new(text: str, stop: str, new_chars: int) -> int:
    """Returns where `stop` first occurs, counting only matches that end in the last `new_chars` characters, or -1."""
    return text.find(stop, max(0, len(text) - new_chars - len(stop) + 1))
