"""Ids back to bytes: undo the merges, then read the symbols."""

import numpy as np

from bese.alphabets.alphabet import Alphabet
from bese.bpe.jit import at, kernel


def decode(ids: np.ndarray, alphabet: Alphabet, merges: np.ndarray, byte_count: int) -> bytes:
    """The text of `ids`, whose tokens count for at most `byte_count`. Each byte read needs one."""
    out = np.empty(byte_count, np.uint8)
    stack = np.empty(len(merges) + 1, np.uint16)
    return out[: _decode(ids, merges, alphabet.reader, stack, out)].tobytes()


@kernel
def _decode(
    ids: np.ndarray, merges: np.ndarray, reader: np.ndarray, stack: np.ndarray, out: np.ndarray
) -> int:
    base = reader.shape[1]
    size = state = 0
    for token in ids:
        stack[0], depth = token, 1
        while depth:
            depth -= 1
            part = stack[at(depth)]
            while part >= base:
                stack[at(depth)] = merges[at(part - base), 1]
                part = merges[at(part - base), 0]
                depth += 1
            state = reader[at(state), part]
            if state < 0:
                out[at(size)] = ~state & 0xFF
                size, state = size + 1, ~state >> 8
    return size
