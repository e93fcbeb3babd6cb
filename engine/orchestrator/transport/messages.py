"""The messages between two transports. The receiver asks for each chunk, so nothing arrives that it has no room for."""

from collections.abc import Iterator, Mapping

import msgspec

from continuo.engine.orchestrator.transport.shm_ring import SLOT_BYTES, Slot
from continuo.engine.tensor_rows import RowLayout, TensorRows
from continuo.engine.tensor_rows import Wanted as Wanted


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive rows of one tensor. A chunk is a list of pieces."""

    name: bytes
    part: int  # which of the tensors of that name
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
    host: str  # the receiver's `host_id`, or empty if it cannot use shared memory


class ChunkReply(msgspec.Struct, frozen=True, tag=True):
    """The answer to a `ChunkRequest`. With neither an error nor a slot, the bytes follow in a ZMQ frame."""

    transfer_id: int
    chunk: int
    error: str | None = None
    slot: Slot | None = None
    checksum: int = 0


class SlotFreed(msgspec.Struct, frozen=True, tag=True):
    """Tells the sender that it may fill a slot again."""

    slot: Slot


def split_into_chunks(wanted: Mapping[bytes, Wanted]) -> list[list[Piece]]:
    """Groups the wanted rows into chunks that each fit a slot. A row larger than a slot is a chunk by itself."""
    chunks: list[list[Piece]] = []
    room = 0
    for name, (rows, start) in wanted.items():
        for part, layout in enumerate(rows.layouts):
            row_bytes = rows.row_bytes(part)
            first = start
            while first < len(rows):
                if room < row_bytes:
                    chunks.append([])
                    room = SLOT_BYTES
                count = min(max(room // row_bytes, 1), len(rows) - first)
                chunks[-1].append(Piece(name, part, first, count, count * row_bytes, layout, len(rows.layouts)))
                first += count
                room -= count * row_bytes
    return chunks


def chunk_size(pieces: list[Piece]) -> int:
    return sum(piece.size for piece in pieces)


def spans(pieces: list[Piece]) -> Iterator[tuple[Piece, slice]]:
    """Yields each piece with its place in the chunk's bytes."""
    start = 0
    for piece in pieces:
        yield piece, slice(start, start + piece.size)
        start += piece.size


def find_mismatch(pieces: list[Piece], offered: Mapping[bytes, TensorRows]) -> str | None:
    """Returns why the offered rows cannot fill these pieces, or None if they can."""
    for piece in pieces:
        rows = offered.get(piece.name)
        if rows is None or piece.first + piece.count > len(rows):
            return "the sender lacks some of the rows"
        if len(rows.layouts) != piece.num_parts:
            return f"the sender has {len(rows.layouts)} tensors, and the receiver {piece.num_parts}"
        if rows.layouts[piece.part] != piece.layout:
            return f"the sender's rows are {rows.layouts[piece.part]}, not {piece.layout}"
    return None
