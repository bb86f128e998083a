"""Easy-to-hard order: sorting documents that are already in shards, through an index on disk."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bese.data.building.writer import ShardWriter
from bese.data.shards import SHARD_HEADER_BYTES
from bese.progress import ShowProgress

INDEX_ROW = np.dtype([("difficulty", "<f4"), ("tokens", "<u4"), ("bytes", "<u4")])
_GROUP = 2048


def write_sorted(
    index: np.ndarray,
    shards: Sequence[Path],
    shard_tokens: int,
    writer: ShardWriter,
    show: ShowProgress,
) -> None:
    """`index` has a row for each document in `shards`. Equally hard documents keep their order."""
    lengths = index["tokens"].astype(np.int64)
    starts = np.cumsum(lengths) - lengths
    order = np.argsort(index["difficulty"], kind="stable")

    def read(start: int, end: int) -> bytes:
        parts = []
        while start < end:
            number, offset = divmod(start, shard_tokens)
            count = min(end - start, shard_tokens - offset)
            with shards[number].open("rb", buffering=0) as file:
                file.seek(SHARD_HEADER_BYTES + 2 * offset)
                parts.append(file.read(2 * count))
            start += count
        return b"".join(parts)

    for done in range(0, len(order), _GROUP):
        rows = order[done : done + _GROUP]
        spans = zip(starts[rows].tolist(), (starts[rows] + lengths[rows]).tolist(), strict=True)
        tokens = np.frombuffer(b"".join(read(*span) for span in spans), "<u2")
        writer.write(tokens, np.cumsum(lengths[rows]) - lengths[rows], index["bytes"][rows])
        show("sorting", done / len(order), f"{done:,} documents")
