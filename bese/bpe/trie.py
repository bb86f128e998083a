"""A trie over 16-bit symbols, as a double array.

A node is one int64: `base << 32 | symbol << 16 | value`. Its child for a symbol is at
`base + symbol`, if that cell names the symbol; no two nodes share a base, and a leaf has base 0.
A value of 0 says that no entry ends at the node. Cell 0 is the root.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bese.bpe.jit import at, kernel, step, wide

MARGIN = 1 << 16  # cells after the last base, so that no look-up needs a test of its bounds


class _Entries(NamedTuple):
    symbols: np.ndarray
    edges: np.ndarray
    order: np.ndarray  # alphabetical


class _Draft(NamedTuple):
    cells: np.ndarray
    ranges: np.ndarray  # by cell: the part of the order that lies below it
    taken: np.ndarray  # by base
    children: np.ndarray  # of one node: (symbol, where its range starts)


def build_trie(symbols: np.ndarray, edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Entry i is `symbols[edges[i]:edges[i + 1]]`, and holds no symbol 0.

    Nodes are laid out in the order of the entries. So with the common ones first, most look-ups
    stay within a few lines of the processor's cache.
    """
    text = symbols.astype(">u2").tobytes()
    keys = [text[2 * start : 2 * end] for start, end in pairwise(edges.tolist())]
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64)
    entries = _Entries(symbols.astype(np.uint16), edges, order)
    size = 2 * MARGIN + len(symbols)
    while True:
        ranges, children = np.empty((size, 2), np.int32), np.empty((MARGIN + 1, 2), np.int64)
        draft = _Draft(np.zeros(size, np.int64), ranges, np.zeros(size, np.bool_), children)
        if _insert(entries, values.astype(np.int64), draft, int(symbols.max(initial=0)) + 1):
            return draft.cells
        size *= 2


@step
def cell_below(trie: np.ndarray, node: int, symbol: int) -> int:
    """The child of `node`, if `is_child` says so. The next look-up need not wait for that test."""
    return trie[at((node >> 32) + symbol)]


@step
def is_child(cell: int, symbol: int) -> bool:
    """For a symbol other than 0, which free cells name."""
    return np.uint16(cell >> 16) == np.uint16(symbol)


@step
def _list_children(entries: _Entries, draft: _Draft, cell: int, depth: int) -> int:
    children, count = draft.children, 0
    for rank in range(draft.ranges[cell, 0], draft.ranges[cell, 1]):
        place = entries.edges[entries.order[rank]] + depth
        if place < entries.edges[entries.order[rank] + 1]:
            symbol = entries.symbols[place]
            if count == 0 or symbol != children[count - 1, 0]:
                children[count, 0], children[count, 1] = symbol, rank
                count += 1
    children[count, 1] = draft.ranges[cell, 1]
    return count


@step
def _has_room(draft: _Draft, base: int, count: int) -> bool:
    room, index = not draft.taken[base], 0
    while room and index < count:
        room = draft.cells[base + draft.children[index, 0]] == 0
        index += 1
    return room


@kernel
def _insert(entries: _Entries, values: np.ndarray, draft: _Draft, cursor: int) -> bool:
    """False if the cells run out. Free cells before the cursor are given up."""
    cells, children = draft.cells, draft.children
    cells[0] = 1 << 16  # or symbol 0 would lead from a leaf to the root
    draft.ranges[0, 0], draft.ranges[0, 1] = 0, len(values)
    for entry in range(len(values)):
        cell, start = wide(0), entries.edges[entry]
        for place in range(start, entries.edges[entry + 1]):
            if cells[cell] >> 32 == 0:
                count = _list_children(entries, draft, cell, place - start)
                base = cursor - children[0, 0]
                while base < len(cells) - MARGIN and not _has_room(draft, base, count):
                    base += 1
                if base >= len(cells) - MARGIN:
                    return False
                if count == 1:
                    cursor = base + children[0, 0]
                draft.taken[base] = True
                cells[cell] |= base << 32
                for index in range(count):
                    below = base + children[index, 0]
                    cells[below] = children[index, 0] << 16
                    draft.ranges[below, 0] = children[index, 1]
                    draft.ranges[below, 1] = children[index + 1, 1]
            cell = (cells[cell] >> 32) + entries.symbols[place]
        cells[cell] |= values[entry]
    return True
