"""Which token joins two others, in two loads and no branch.

Think of a square with a row for each left part and a column for each right part. It is nearly
empty, so its rows are laid over each other in one array, each shifted until its entries fall on
free slots. A slot names the row that owns it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bese.bpe.jit import at, kernel, step, wide

NO_MERGE = 1 << 16  # above every id
EMPTY = NO_MERGE - 1  # slots hold ids less one, so whatever matches this reads as NO_MERGE


class MergeTable(NamedTuple):
    rows: np.ndarray  # (tokens,) uint32: the slot at which each left part's row starts
    slots: np.ndarray  # uint32: `left << 16 | id - 1`
    merges: np.ndarray  # (tokens, 2): the parts of each token; zeros for symbols
    lengths: np.ndarray  # (tokens,): in symbols


def build_table(base: int, merges: np.ndarray, shortcuts: Sequence[int] = ()) -> MergeTable:
    """The `shortcuts` are tokens that come ready made, and so take the place of one symbol."""
    parts = np.concatenate([np.zeros((base, 2), np.uint16), merges])
    lengths = np.zeros(len(parts), np.int32)
    lengths[[*range(base), *shortcuts]] = 1
    _add_lengths(parts, lengths)
    lefts = merges[:, 0]
    sizes = np.bincount(lefts, minlength=len(parts))
    order = base + np.lexsort((lefts, -sizes[lefts]))  # row by row, the fullest first
    room = 4 * len(parts)
    while True:
        slots = np.full(room, EMPTY, np.uint32)
        table = MergeTable(np.zeros(len(parts), np.uint32), slots, parts, lengths)
        if _lay_rows(table, order, sizes):
            return table
        room *= 2


@step
def _look_up(table: MergeTable, left: int, right: int) -> int:
    """The id less one. It is at least EMPTY if the slot is free, or another row's."""
    return table.slots[at(wide(table.rows[at(left)]) + wide(right))] ^ wide(left) << 16


@step
def merged(table: MergeTable, left: int, right: int) -> int:
    """The id that joins two tokens, or NO_MERGE."""
    return min(_look_up(table, left, right), EMPTY) + 1


@step
def merges_below(table: MergeTable, left: int, right: int, limit: int) -> bool:
    """`merged(table, left, right) < limit`, for a limit up to NO_MERGE."""
    return _look_up(table, left, right) < limit - 1


@kernel
def _add_lengths(parts: np.ndarray, lengths: np.ndarray) -> None:
    for token in range(len(parts)):
        if not lengths[token]:
            lengths[token] = lengths[parts[token, 0]] + lengths[parts[token, 1]]


@step
def _fits(table: MergeTable, row: np.ndarray, start: int) -> bool:
    free = 0
    while free < len(row) and table.slots[start + table.merges[row[free], 1]] == EMPTY:
        free += 1
    return free == len(row)


@kernel
def _lay_rows(table: MergeTable, order: np.ndarray, sizes: np.ndarray) -> bool:
    """False if the slots run out. The search starts over only when rows get half as full."""
    done = start = searched_size = wide(0)
    while done < len(order):
        left = wide(table.merges[order[done], 0])
        row = order[done : done + sizes[left]]
        if not searched_size // 2 < len(row) <= searched_size:
            start, searched_size = 0, len(row)
        while not _fits(table, row, start):
            start += 1
            if start + len(table.rows) > len(table.slots):
                return False
        table.rows[left] = start
        for token in row:
            table.slots[start + table.merges[token, 1]] = left << 16 | token - 1
        done += len(row)
    return True
