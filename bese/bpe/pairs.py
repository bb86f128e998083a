"""Which token joins two others: a cuckoo table, so that a look-up is two loads and no branch.

Multiplying a 32-bit pair by an odd number permutes it. The product's top bits (16 or more) pick a
slot, and the slot holds its low 16 bits, so four bytes identify the pair exactly and hold its id.
"""

import itertools
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bese.bpe.jit import at, kernel, step, wide

NO_MERGE = 1 << 16  # above every id
EMPTY = NO_MERGE - 1  # slots hold ids less one, so whatever matches this reads as NO_MERGE
MOST_MOVES = 500


class MergeTable(NamedTuple):
    slots: np.ndarray  # uint32; even slots belong to the first factor, odd ones to the second
    first_factor: int
    second_factor: int
    shift: int
    merges: np.ndarray  # (tokens, 2): the parts of each token; zeros for symbols
    lengths: np.ndarray  # (tokens,): in symbols


def build_table(base: int, merges: np.ndarray, shortcuts: Sequence[int] = ()) -> MergeTable:
    """The `shortcuts` are tokens that come ready made, and so take the place of one symbol."""
    parts = np.concatenate([np.zeros((base, 2), np.uint16), merges])
    lengths = np.zeros(len(parts), np.int32)
    lengths[[*range(base), *shortcuts]] = 1
    factors = random.Random(0)
    for attempt in itertools.count():
        bits = 16 + attempt // 8
        first, second = factors.getrandbits(32) | 1, factors.getrandbits(32) | 1
        slots = np.full(2 << bits, EMPTY, np.uint32)
        table = MergeTable(slots, first, second, 32 - bits, parts, lengths)
        if _fill(table, base):
            break
    return table


@step
def _locate(table: MergeTable, left: int, right: int, side: int) -> tuple[np.uintp, int]:
    """A pair's slot on one side, and the upper half that the slot has if the pair is there."""
    factor = table.second_factor if side else table.first_factor
    product = (wide(left) << 16 | wide(right)) * factor & 0xFFFFFFFF
    return at(2 * (product >> table.shift) + side), (product & 0xFFFF) << 16


@step
def merged(table: MergeTable, left: int, right: int) -> int:
    """The id that joins two tokens, or NO_MERGE."""
    one, one_check = _locate(table, left, right, wide(0))
    other, other_check = _locate(table, left, right, wide(1))
    return min(table.slots[one] ^ one_check, table.slots[other] ^ other_check, EMPTY) + 1


@kernel
def _fill(table: MergeTable, base: int) -> bool:
    """False if some pairs keep pushing each other out."""
    for token in range(base, len(table.merges)):
        left, right = table.merges[token, 0], table.merges[token, 1]
        if not table.lengths[token]:
            table.lengths[token] = table.lengths[left] + table.lengths[right]
        homeless, moves = token, 0
        while homeless != NO_MERGE:
            if moves == MOST_MOVES:
                return False
            left, right = table.merges[homeless, 0], table.merges[homeless, 1]
            slot, check = _locate(table, left, right, moves & 1)
            homeless, table.slots[slot] = (table.slots[slot] & 0xFFFF) + 1, check | homeless - 1
            moves += 1
    return True
