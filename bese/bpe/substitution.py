"""The first layer: text to symbols, one for each anchor and one for each other byte.

From left to right, the longest anchor that starts and ends where parts meet takes its place.
An anchor's symbol is no byte's, so no text can imitate it, not even its own code point.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bese.alphabets.alphabet import BOS
from bese.alphabets.code_words import JOINED, LOWER, UPPER, pair_table
from bese.bpe.jit import at, kernel, pack, step, wide
from bese.bpe.trie import build_trie, child

APART, TOGETHER, CAPITALS = 0, 1, 2
FIRST_LOWER, LAST_LOWER = LOWER[0], LOWER[-1]


class Substitution(NamedTuple):
    trie: np.ndarray  # over bytes
    bonds: np.ndarray  # [a, b]: how two bytes in a row stand to each other
    first_byte: int  # the symbol of byte 0

    def apply(self, documents: list[bytes]) -> np.ndarray:
        """uint16 symbols, with BOS before each document and a 0 at the end."""
        data, edges = pack(documents)
        symbols = np.empty(edges[-1] + len(edges), np.uint16)
        return symbols[: _substitute(self, data, edges, symbols)]


def build_substitution(anchors: Sequence[str], first_byte: int) -> Substitution:
    """The anchors get the symbols after those of the bytes."""
    data, edges = pack([word.encode() for word in anchors])
    trie = build_trie(data, edges, first_byte + 256 + np.arange(len(anchors)))
    bonds = TOGETHER * pair_table(*JOINED) + CAPITALS * pair_table((UPPER, UPPER))
    return Substitution(trie, bonds.astype(np.uint8), first_byte)


@step
def _parts_meet(bonds: np.ndarray, data: np.ndarray, place: int, end: int) -> bool:
    """Whether they do before `place`, which is not the first of its document."""
    bond = bonds[data[at(place - 1)], data[at(place)]]
    if bond == CAPITALS and place + 1 < end:
        return FIRST_LOWER <= data[at(place + 1)] <= LAST_LOWER
    return bond == APART or place == end


@kernel
def _substitute(
    rules: Substitution, data: np.ndarray, edges: np.ndarray, symbols: np.ndarray
) -> int:
    trie, size = rules.trie, 0
    for document in range(len(edges) - 1):
        place, end = edges[document], edges[document + 1]
        symbols[size] = BOS
        size += 1
        while place < end:
            anchor, after, node, reach = wide(0), place, trie[0], place
            while reach < end:
                node = child(trie, node, wide(data[at(reach)]))
                if node == 0:
                    break
                reach += 1
                if node & 0xFFFF and _parts_meet(rules.bonds, data, reach, end):
                    anchor, after = node & 0xFFFF, reach
            if anchor:
                symbols[at(size)], size, place = anchor, size + 1, after
                continue
            while True:
                symbols[at(size)] = rules.first_byte + data[at(place)]
                size, place = size + 1, place + 1
                if _parts_meet(rules.bonds, data, place, end):
                    break
    symbols[size] = 0
    return size + 1
