"""BPE without merging, for unsplit text and large vocabularies.

A list of tokens is what plain BPE makes of their text exactly when BPE leaves each two neighbours
as they are. So take the longest token that may follow the last, and step back where none may.
A place that led nowhere is never tried again, which keeps the time linear. The method is known
from GitHub's `bpe` crate.
"""

from typing import NamedTuple

import numpy as np

from bese.bpe.jit import at, kernel, step, wide
from bese.bpe.pairs import NO_MERGE, MergeTable, build_table, merges_below
from bese.bpe.trie import build_trie, cell_below, is_child

# All that a step needs of a token lies together, as much of the time goes to waiting for memory.
# `shorter` is the longest other token that it begins with, or 0.
TOKEN = np.dtype([(name, np.uint16) for name in ("left", "right", "length", "shorter")])


class Backtracker(NamedTuple):
    table: MergeTable
    base: int
    trie: np.ndarray  # a node's value is the longest token on the way to it that BPE can make
    tokens: np.ndarray  # of TOKEN

    def encode(self, symbols: np.ndarray) -> np.ndarray:
        """The ids of uint16 symbols. The last symbol is 0, and no other is."""
        ids = np.empty(len(symbols) + 1, np.uint16)
        return ids[1 : _encode(self, symbols, np.zeros(len(symbols), np.bool_), ids)].copy()


def build_backtracker(base: int, merges: np.ndarray) -> Backtracker:
    """No token has more than 65,535 symbols."""
    table = build_table(base, merges)
    tokens = np.zeros(len(table.lengths), TOKEN)
    (tokens["left"], tokens["right"]), tokens["length"] = table.merges.T, table.lengths
    edges = np.r_[0, table.lengths.cumsum(dtype=np.int64)]
    symbols = np.zeros(edges[-1] + 1, np.uint16)
    values = np.arange(len(tokens))
    _spell_tokens(table, tokens, base, edges, symbols, values)
    trie = build_trie(symbols, edges[1:], values[1:])
    _pass_values_down(trie, symbols, edges, tokens)
    return Backtracker(table, base, trie, tokens)


@step
def _stay_apart(
    table: MergeTable, tokens: np.ndarray, base: int, left: int, right: int, limit: int
) -> bool:
    """Whether no merge below `limit` reaches across two tokens while they are being made.

    It undoes their merges from the newest on. In a tie the leftmost place wins.
    """
    while not merges_below(table, left, right, limit):
        limit = max(left, right + 1)
        if limit <= base:
            return True
        # No processor can predict which of the two is newer, so a mask chooses and not a branch.
        left_is_newer = (right - left) >> 63
        left ^= (left ^ wide(tokens[at(left)].right)) & left_is_newer
        right ^= (right ^ wide(tokens[at(right)].left)) & ~left_is_newer
    return False


@step
def _longest(trie: np.ndarray, symbols: np.ndarray, place: int, end: int) -> int:
    node = trie[0]
    while place < end:
        symbol = wide(symbols[at(place)])
        cell = cell_below(trie, node, symbol)
        if not is_child(cell, symbol):
            break
        node, place = cell, place + 1
    return node & 0xFFFF


@kernel
def _spell_tokens(
    table: MergeTable,
    tokens: np.ndarray,
    base: int,
    edges: np.ndarray,
    symbols: np.ndarray,
    values: np.ndarray,
) -> None:
    """Write out each token's symbols, and zero the value of one that BPE can never make."""
    for token in range(base):
        symbols[token] = token
    for token in range(base, len(values)):
        place = edges[token]
        for part in table.merges[token]:
            for symbol in symbols[edges[part] : edges[part + 1]]:
                symbols[place] = symbol
                place += 1
        left, right = wide(table.merges[token, 0]), wide(table.merges[token, 1])
        has_parts = values[left] and values[right]
        if not (has_parts and _stay_apart(table, tokens, base, left, right, token)):
            values[token] = 0


@kernel
def _pass_values_down(
    trie: np.ndarray, symbols: np.ndarray, edges: np.ndarray, tokens: np.ndarray
) -> None:
    """Give each node that has no value its parent's, and each token its `shorter`."""
    for token in range(1, len(tokens)):
        node = trie[0]
        for symbol in symbols[edges[token] : edges[token + 1]]:
            tokens[token].shorter = node & 0xFFFF
            cell = (node >> 32) + symbol
            if trie[cell] & 0xFFFF == 0:
                trie[cell] |= node & 0xFFFF
            node = trie[cell]


@kernel
def _encode(engine: Backtracker, symbols: np.ndarray, dead: np.ndarray, ids: np.ndarray) -> int:
    """Fill `ids[1:]`, and return where they end."""
    table, tokens, base, size = engine.table, engine.tokens, engine.base, len(symbols) - 1
    ids[0], count, place, last = 0, 1, wide(0), wide(0)
    while place < size:
        token = _longest(engine.trie, symbols, place, size)
        while True:
            end = place + tokens[at(token)].length
            if not dead[at(end)] and _stay_apart(table, tokens, base, last, token, wide(NO_MERGE)):
                break
            token = wide(tokens[at(token)].shorter)
            while token == 0:
                dead[at(place)] = True
                token, place = wide(tokens[at(last)].shorter), place - tokens[at(last)].length
                count -= 1
                last = wide(ids[at(count - 1)])
        ids[at(count)], count, place, last = token, count + 1, end, token
    return count
