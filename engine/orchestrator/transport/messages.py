"""What two docks say to each other. The receiver asks for each chunk, so nothing comes that it has no room for."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from continuo.engine.orchestrator.transport.shm_ring import SLOT_BYTES, Slot
from continuo.engine.orchestrator.transport.tensor_rows import RowLayout, TensorRows


class Wanted(NamedTuple):
    into: TensorRows
    first: int = 0  # the receiver has the rows before it


class Piece(msgspec.Struct, frozen=True, array_like=True):
    name: bytes
    part: int  # which of the tensors
    first: int
    count: int
    size: int  # in bytes
    layout: RowLayout
    num_parts: int


class ChunkRequest(msgspec.Struct, frozen=True, tag=True):
    transfer_id: int
    chunk: int
    pieces: list[Piece]
    reply_to: str
    host: str  # empty asks for frames


class ChunkReply(msgspec.Struct, frozen=True, tag=True):
    """With neither an error nor a slot, the bytes follow in a frame."""

    transfer_id: int
    chunk: int
    error: str | None = None
    slot: Slot | None = None
    checksum: int = 0


class Freed(msgspec.Struct, frozen=True, tag=True):
    slot: Slot


def chunks_of(wanted: Mapping[bytes, Wanted]) -> list[list[Piece]]:
    """Each fits a slot, unless a single row does not."""
    chunks, room = list[list[Piece]](), 0
    for name, (rows, start) in wanted.items():
        for part, layout in enumerate(rows.layouts):
            first, width = start, rows.row_bytes(part)
            while first < len(rows):
                if room < width:
                    chunks.append([])
                    room = SLOT_BYTES
                count = min(max(room // width, 1), len(rows) - first)
                chunks[-1].append(Piece(name, part, first, count, count * width, layout, len(rows.layouts)))
                first, room = first + count, room - count * width
    return chunks


def spans(pieces: list[Piece]) -> Iterator[tuple[Piece, slice]]:
    start = 0
    for piece in pieces:
        yield piece, slice(start, start + piece.size)
        start += piece.size


def mismatch(piece: Piece, cargo: Mapping[bytes, TensorRows]) -> str | None:
    if (rows := cargo.get(piece.name)) is None or piece.first + piece.count > len(rows):
        return "the sender lacks some of the rows"
    if len(rows.layouts) != piece.num_parts:
        return f"the sender has {len(rows.layouts)} tensors, and the receiver {piece.num_parts}"
    if (own := rows.layouts[piece.part]) != piece.layout:
        return (
            f"the sender's rows are {own.dtype} {list(own.shape)}, not {piece.layout.dtype} {list(piece.layout.shape)}"
        )
    return None
