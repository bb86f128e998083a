"""The first layer: text to symbols, one for each anchor and one for each other byte.

From left to right, the longest anchor that starts and ends where parts meet takes its place.
An anchor's symbol is no byte's, so no text can imitate it, not even its own code point.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bese.alphabets.alphabet import BOS
from bese.alphabets.code_words import JOINED, LOWER, UPPER, pair_table
from bese.bpe.jit import at, kernel, load64, pack, step, wide
from bese.bpe.trie import build_trie, cell_below, is_child

APART, TOGETHER, CAPITALS = 0, 1, 2
FIRST_LOWER, LAST_LOWER = LOWER[0], LOWER[-1]


class Substitution(NamedTuple):
    trie: np.ndarray  # over bytes
    bonds: np.ndarray  # [a, b]: how two bytes in a row stand to each other
    openings: np.ndarray  # [a | b << 8]: bit `c % 32` is set if an anchor may start with a, b, c
    may_part: np.ndarray  # [a | b << 8]: 1 unless the bond is TOGETHER
    first_byte: int  # the symbol of byte 0

    def apply(self, documents: list[bytes]) -> np.ndarray:
        """uint16 symbols, with BOS before each document and a 0 at the end."""
        data, edges = pack(documents)
        symbols = np.empty(edges[-1] + len(edges), np.uint16)
        return symbols[: _substitute(self, data, edges, symbols)]


def build_substitution(anchors: Sequence[str], first_byte: int) -> Substitution:
    """The anchors, each of two bytes or more, get the symbols after those of the bytes."""
    words = [word.encode() for word in anchors]
    openings = np.zeros(1 << 16, np.uint32)
    for word in words:
        openings[word[0] | word[1] << 8] |= 1 << word[2] % 32 if word[2:] else 0xFFFFFFFF
    data, edges = pack(words)
    trie = build_trie(data, edges, first_byte + 256 + np.arange(len(anchors)))
    bonds = TOGETHER * pair_table(*JOINED) + CAPITALS * pair_table((UPPER, UPPER))
    may_part = (bonds != TOGETHER).T.ravel().astype(np.uint8)
    return Substitution(trie, bonds.astype(np.uint8), openings, may_part, first_byte)


@step
def _parts_meet(bonds: np.ndarray, data: np.ndarray, place: int, end: int) -> bool:
    """Whether they do before `place`, which is not the first of its document."""
    bond = bonds[data[at(place - 1)], data[at(place)]]
    if bond == CAPITALS and place + 1 < end:
        return FIRST_LOWER <= data[at(place + 1)] <= LAST_LOWER
    return bond == APART or place == end


@step
def _longest_anchor(rules: Substitution, data: np.ndarray, place: int, end: int) -> tuple[int, int]:
    """The symbol for what starts at `place`, an anchor or else one byte, and where that ends."""
    symbol, after, node = rules.first_byte + data[at(place)], place + 1, rules.trie[0]
    while place < end:
        byte = wide(data[at(place)])
        node = cell_below(rules.trie, node, byte)
        if not (byte and is_child(node, byte)):
            break
        place += 1
        if node & 0xFFFF and _parts_meet(rules.bonds, data, place, end):
            symbol, after = node & 0xFFFF, place
    return symbol, after


@kernel
def _substitute(
    rules: Substitution, data: np.ndarray, edges: np.ndarray, symbols: np.ndarray
) -> int:
    size = 0
    for document in range(len(edges) - 1):
        start, end = edges[document], edges[document + 1]
        symbols[size] = BOS
        size, place, may_start = size + 1, start, wide(1)
        while place < end:
            ahead = wide(load64(data, place))
            pair, third = at(ahead & 0xFFFF), ahead >> 16 & 31
            # Most bytes fail one of two tests. Together they take one branch, seldom mispredicted.
            if (wide(rules.openings[pair]) >> third) & may_start and (
                place == start or _parts_meet(rules.bonds, data, place, end)
            ):
                symbols[at(size)], place = _longest_anchor(rules, data, place, end)
            else:
                symbols[at(size)], place = rules.first_byte + (ahead & 0xFF), place + 1
                may_start = wide(rules.may_part[pair])
            size += 1
    symbols[size] = 0
    return size + 1
