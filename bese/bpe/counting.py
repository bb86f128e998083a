"""Counting the words of documents, for the kinds that split text before they learn."""

import numpy as np

from bese.bpe.jit import at, kernel, pack, step, wide
from bese.bpe.splitting import Cuts, split

WORDS_AT_ONCE = 1 << 22


def count_between_cuts(documents: list[bytes], cuts: Cuts, counts: dict[bytes, int]) -> None:
    """Add the words that `split` makes with `cuts` to `counts`."""
    data, edges = pack(documents)
    every_bound = split(data, edges, cuts)
    text = memoryview(data.data)
    for first in range(0, len(every_bound) - 1, WORDS_AT_ONCE):
        bounds = every_bound[first : first + WORDS_AT_ONCE + 1]
        rows = np.empty((len(bounds), 3), np.uint32)
        slots = np.zeros(1 << (len(bounds) * 3 // 2).bit_length(), np.uint32)
        distinct = _count(data, bounds, slots, rows)
        for start, end, count in zip(*rows[1 : distinct + 1].T.tolist(), strict=True):
            word = bytes(text[start:end])
            counts[word] = counts.get(word, 0) + count


@step
def _same(data: np.ndarray, start: int, end: int, other_start: int, other_end: int) -> bool:
    same = end - start == other_end - other_start
    while same and start < end:
        same = data[at(start)] == data[at(other_start)]
        start, other_start = start + 1, other_start + 1
    return same


@kernel
def _count(data: np.ndarray, bounds: np.ndarray, slots: np.ndarray, rows: np.ndarray) -> int:
    """Fill `rows`, from row 1, with (start, end, count) of each distinct word. Return how many."""
    mask, distinct = len(slots) - 1, 0
    for word in range(len(bounds) - 1):
        start, end = wide(bounds[word]), wide(bounds[word + 1])
        if start == end:
            continue
        mixed = 0
        for place in range(start, end):
            mixed = (mixed + data[at(place)] + 1) * 0x2545F4914F6CDD1D
            mixed ^= mixed >> 29
        slot = at(mixed >> 32 & mask)
        while slots[slot] and not _same(
            data, start, end, wide(rows[slots[slot], 0]), wide(rows[slots[slot], 1])
        ):
            slot = at((wide(slot) + 1) & mask)
        if not slots[slot]:
            distinct += 1
            slots[slot] = distinct
            rows[distinct, 0], rows[distinct, 1], rows[distinct, 2] = start, end, 0
        rows[slots[slot], 2] += 1
    return distinct
