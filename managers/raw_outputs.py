"""Collects the logits and last hidden states that requests ask for.

Each row travels in the `TokenLogprobs` of the token that it predicts. So whatever drops or repeats a token, such as a
stop string, a wrong draft or a restart, does the same to its row.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from continuo.managers.messages import Positions, RawName, Request, TextPiece, TokenLogprobs
from continuo.managers.outputs import Delta, Output, Result, Rows

Widths = Mapping[RawName, int]  # the values in a row


class RawSizes(NamedTuple):
    """How many values a call can return."""

    of_outputs: int = 0  # if every output runs to its max_tokens
    per_token: int = 0  # the most that come with one token
    names: tuple[RawName, ...] = ()


def raw_sizes(requests: Sequence[Request], widths: Widths) -> RawSizes:
    of_outputs = 0
    per_token = 0
    names: set[RawName] = set()
    for request in requests:
        wanted = request.sampling.raw_outputs
        for name, positions in wanted.items():
            num_rows = 1 if positions == "last" else request.sampling.max_tokens
            of_outputs += len(request.choices) * num_rows * widths[name]
            names.add(name)
        per_token = max(per_token, sum(widths[name] for name in wanted))
    return RawSizes(of_outputs, per_token, tuple(sorted(names)))


def num_prompt_values(request: Request, widths: Widths) -> int:
    width = sum(widths[name] for name, positions in request.sampling.raw_outputs.items() if positions == "all")
    return (len(request.prompt_token_ids) - 1) * width


def without_stale_rows(piece: TextPiece, wanted: Mapping[RawName, Positions]) -> TextPiece:
    """Returns a piece that another token has followed, less the rows of which only the last is wanted."""
    stale: dict[str, None] = {name: None for name, positions in wanted.items() if positions == "last"}
    if not stale or not piece.logprobs:
        return piece
    return replace(piece, logprobs=replace(piece.logprobs, **stale))


class RawCollector:
    """Collects one output's rows."""

    def __init__(self, wanted: Mapping[RawName, Positions], widths: Widths) -> None:
        self._wanted = wanted
        self._widths = dict(widths)
        self._kept = {name: bytearray() for name in wanted}

    def add_prompt(self, scores: Sequence[TokenLogprobs], result: Result) -> None:
        for name, positions in self._wanted.items():
            if positions == "all":
                data = bytearray().join(self._row(score, name) for score in scores)
                setattr(result, f"prompt_{name}", self._array(data, name))

    def add_token(self, record: TokenLogprobs, delta: Delta, keeps_rows: bool) -> None:
        """Puts a token's rows into its delta. With `keeps_rows` they will be in the output too."""
        for name, positions in self._wanted.items():
            row = self._row(record, name)
            if positions == "last":
                self._kept[name] = bytearray(row)
                continue
            setattr(delta, name, self._array(bytearray(row), name))
            if keeps_rows:
                self._kept[name] += row

    def close(self, output: Output, delta: Delta) -> None:
        for name, positions in self._wanted.items():
            rows = self._array(self._kept[name], name)
            setattr(output, name, rows)
            if positions == "last":
                setattr(delta, name, rows)

    def _row(self, record: TokenLogprobs, name: RawName) -> bytes:
        row: bytes = getattr(record, name) or b""
        if row:  # on the slower path, a model's widths need not be those of its config
            self._widths[name] = len(row) // np.float32().itemsize
        return row

    def _array(self, data: bytearray, name: RawName) -> Rows:
        return np.frombuffer(data, np.float32).reshape(-1, self._widths[name])
