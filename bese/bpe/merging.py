"""Two ways to merge the symbols of one word, and the gate that picks between them.

Both work in place on `space.tokens[:size]`, return the new size, and give the ids of plain BPE.
"""

from typing import NamedTuple

import numpy as np

from bese.bpe.cache import BLOCK
from bese.bpe.jit import at, highest_bit, lowest_bit, step, wide
from bese.bpe.pairs import NO_MERGE, MergeTable, merged
from bese.bpe.spelling import SPARE

ASCII_LIMIT, OTHER_LIMIT = 60, 48  # the most symbols that go to the passes
LONGEST_PASSES = 60  # they keep a bit for each symbol in one integer
LISTS = NO_MERGE + 1
LONGEST_WORD = (
    (1 << 32) - LISTS
) // 3  # symbols; the queue has up to three 32-bit entries for each


class Scratch(NamedTuple):
    """One thread's scratch arrays."""

    tokens: np.ndarray
    keys: np.ndarray  # for the cache
    row: np.ndarray  # passes: the word between two zeros
    offers: np.ndarray  # passes: `id << 6 | place` of the merge that each place offers
    waiting: np.ndarray  # queue, upper tier: a bit for each merge whose list has places
    summary: np.ndarray  # a bit for each integer of `waiting` that is not zero
    entries: np.ndarray  # queue, lower tier: (place, next entry); entry m heads merge m's list
    tails: np.ndarray  # the last entry of each list


def build_scratch(longest_word: int) -> Scratch:
    return Scratch(
        np.empty(longest_word + SPARE, np.uint16),
        np.empty((BLOCK, 3), np.uint64),
        np.empty(LONGEST_PASSES + 2, np.uint16),
        np.empty(LONGEST_PASSES + 8, np.uint32),
        np.zeros(LISTS // 64 + 1, np.int64),
        np.zeros(LISTS // 64**2 + 1, np.int64),
        np.empty((LISTS + 3 * longest_word, 2), np.uint32),
        np.arange(LISTS, dtype=np.uint32),
    )


def gate_limits(ascii_limit: int = ASCII_LIMIT, other_limit: int = OTHER_LIMIT) -> np.ndarray:
    """By a word's first content byte. The last entry is for a word that is only a delimiter."""
    limits = [ascii_limit] * 128 + [other_limit] * 128 + [min(ascii_limit, other_limit)]
    return np.minimum(limits, LONGEST_PASSES)


@step
def gate_limit(data: np.ndarray, start: int, end: int, limits: np.ndarray) -> int:
    """The limit for a word. One leading delimiter is skipped, so that " word" counts as ASCII."""
    first, second, third = data[at(start)], data[at(start + 1)], data[at(start + 2)]
    skip = wide((first == 32) | (np.uint8(first - 9) < 5))
    if first == 0xC4 and second == 0xA0 and end - start >= 2:  # Ġ
        skip = wide(2)
    elif first == 0xE2 and second == 0x96 and third == 0x81 and end - start >= 3:  # ▁
        skip = wide(3)
    return limits[data[at(start + skip)]] if start + skip < end else limits[256]


@step
def merge_by_passes(table: MergeTable, space: Scratch, size: int) -> int:
    """Scan for the earliest merge, make it, and scan again. Quadratic, but with no upkeep.

    One bit for each place says whether a token starts there. A zero on each side of the word joins
    nothing, so its ends need no tests.
    """
    tokens, offers = space.row, space.offers
    nothing = NO_MERGE << 6
    tokens[0] = tokens[at(size + 1)] = 0
    left = np.uint16(0)
    for place in range(1, size + 1):
        right = tokens[at(place)] = space.tokens[at(place - 1)]
        offers[at(place - 1)] = merged(table, left, right) << 6 | place - 1
        left = right
    for place in range(8):
        offers[at(size + place)] = nothing
    starts = (1 << size + 2) - 1
    while True:
        best, block = np.uint32(nothing), 1
        while block < size:
            best = min(best, _least_of_eight(offers, block))
            block += 8
        if best >= nothing:
            break
        token, place = wide(best) >> 6, wide(best) & 63
        middle = lowest_bit(starts & -2 << place)
        starts ^= 1 << middle
        before, after = highest_bit(starts & ~(-1 << place)), lowest_bit(starts & -2 << place)
        tokens[at(place)], offers[at(middle)] = token, nothing
        offers[at(place)] = merged(table, token, tokens[at(after)]) << 6 | place
        offers[at(before)] = merged(table, tokens[at(before)], token) << 6 | before
    starts ^= 1 | 1 << size + 1
    count = 0
    while starts:
        space.tokens[at(count)] = tokens[at(lowest_bit(starts))]
        starts &= starts - 1
        count += 1
    return count


@step
def _least_of_eight(values: np.ndarray, first: int) -> int:
    a = min(values[at(first)], values[at(first + 1)])
    b = min(values[at(first + 2)], values[at(first + 3)])
    c = min(values[at(first + 4)], values[at(first + 5)])
    d = min(values[at(first + 6)], values[at(first + 7)])
    return min(min(a, b), min(c, d))


@step
def _enqueue(space: Scratch, entry: int, token: int, place: int) -> int:
    """List `place` under the merge `token`. Return the bit of the `summary` integer it touched."""
    space.entries[at(entry), 0], space.entries[at(entry), 1] = place, 0
    space.entries[space.tails[at(token)], 1] = entry
    space.tails[at(token)] = entry
    space.waiting[at(token >> 6)] |= 1 << (token & 63)
    space.summary[at(token >> 12)] |= 1 << (token >> 6 & 63)
    return 1 << (token >> 12)


@step
def merge_by_queue(table: MergeTable, space: Scratch, size: int) -> int:
    """A bit set of merges, and under each a list of places. Linear in the word's length.

    A pair arises only while the newer of its two tokens is being made, from left to right, so each
    list is in order without sorting. Pairs that do not merge go to a list that is never read, which
    is cheaper than a test. A token stands at its first and its last symbol, so its length leads to
    both neighbours.
    """
    tokens, lengths = space.tokens, table.lengths
    space.tails[NO_MERGE] = NO_MERGE
    top, used = wide(0), wide(LISTS)
    for place in range(size - 1):
        top |= _enqueue(space, used, merged(table, tokens[at(place)], tokens[at(place + 1)]), place)
        used += 1
    while top & 0xFFFF:
        high = lowest_bit(top)
        low = high << 6 | lowest_bit(space.summary[at(high)])
        token = low << 6 | lowest_bit(space.waiting[at(low)])
        space.waiting[at(low)] ^= 1 << (token & 63)
        space.summary[at(high)] ^= wide(space.waiting[at(low)] == 0) << (low & 63)
        top ^= wide(space.summary[at(high)] == 0) << high
        space.tails[at(token)] = token

        left, right = table.merges[at(token), 0], table.merges[at(token), 1]
        entry = space.entries[at(token), 1]
        while entry:
            place, entry = wide(space.entries[entry, 0]), space.entries[entry, 1]
            middle, end = place + lengths[left], place + lengths[at(token)]
            if (tokens[at(place)] != left) | (tokens[at(middle)] != right):
                continue  # an earlier merge took one of the two
            tokens[at(place)] = tokens[at(middle)] = tokens[at(end - 1)] = token
            if place:
                other = tokens[at(place - 1)]
                top |= _enqueue(space, used, merged(table, other, token), place - lengths[other])
            if end < size:
                top |= _enqueue(space, used + 1, merged(table, token, tokens[at(end)]), place)
            used += 2
    place = count = 0
    while place < size:
        tokens[at(count)] = tokens[at(place)]
        place += lengths[tokens[at(count)]]
        count += 1
    return count
