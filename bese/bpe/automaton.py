"""BPE in one table look-up a symbol, for unsplit text.

A state of the automaton knows the last token of the text so far (see states.py). A pass forward
notes the state after each symbol, and a pass backward hops from token to token. Neither has a
branch that depends on the text.
"""

from typing import NamedTuple

import numpy as np

from bese.alphabets.alphabet import BOS, LONGEST_SPELLING, Alphabet
from bese.bpe.jit import at, kernel, pack, step, store64, wide
from bese.bpe.states import derive_states

MOST_TOKENS = 1 << 14  # deriving the states takes time and memory that grow with its square
ROW = 64  # table entries a state, and so the largest alphabet


class Automaton(NamedTuple):
    spellings: np.ndarray  # (256,) uint64: a byte's symbols, one in each of its eight bytes
    widths: np.ndarray  # (256,)
    steps: np.ndarray  # (states * ROW,) uint32: `length of its last token << 16 | next state`
    last_tokens: np.ndarray  # (states,)

    def encode(self, documents: list[bytes]) -> np.ndarray:
        """Ids with BOS before each document. To the automaton BOS is a symbol that joins none."""
        data, edges = pack(documents)
        symbols = np.empty(len(data) * LONGEST_SPELLING + len(edges), np.uint8)
        size = _spell(data, edges, self.spellings, self.widths, symbols)
        trail = np.empty(size, np.uint32)
        _walk_forward(symbols, self.steps, trail)
        ids = np.empty(size, np.uint16)
        return ids[_walk_back(trail, self.last_tokens, ids) :].copy()


def build_automaton(alphabet: Alphabet, merges: np.ndarray) -> Automaton | None:
    """The automaton, or None where it would be too large."""
    if alphabet.split != "none" or alphabet.size > ROW or alphabet.size + len(merges) > MOST_TOKENS:
        return None
    states = derive_states(alphabet.size, merges.tolist())
    if states is None:
        return None
    entries = np.array(states.last_lengths) << 16 | np.arange(len(states.steps))
    steps = np.zeros((len(entries), ROW), np.uint32)
    steps[:, : alphabet.size] = entries[np.array(states.steps)]
    spellings = alphabet.table.astype(np.uint8).view(np.uint64).ravel()
    return Automaton(
        spellings, alphabet.widths, steps.ravel(), np.array(states.last_tokens, np.uint16)
    )


@kernel
def _spell(
    data: np.ndarray,
    edges: np.ndarray,
    spellings: np.ndarray,
    widths: np.ndarray,
    symbols: np.ndarray,
) -> int:
    size = 0
    for document in range(len(edges) - 1):
        symbols[size] = BOS
        size += 1
        for place in range(edges[document], edges[document + 1]):
            byte = data[at(place)]
            store64(symbols, size, spellings[byte])
            size += widths[byte]
    return size


@kernel
def _walk_forward(symbols: np.ndarray, steps: np.ndarray, trail: np.ndarray) -> None:
    """Fill `trail` with the entry of `steps` that each symbol leads to.

    One look-up waits for the last, so four quarters of the text are walked at once, each from the
    first state. Then each is walked from its true state until both walks agree, as they soon do.
    """
    quarter = len(trail) // 4
    a = b = c = d = np.uint32(0)
    for place in range(quarter):
        a = _advance(symbols, steps, trail, place, a)
        b = _advance(symbols, steps, trail, place + quarter, b)
        c = _advance(symbols, steps, trail, place + 2 * quarter, c)
        d = _advance(symbols, steps, trail, place + 3 * quarter, d)
    for place in range(4 * quarter, len(trail)):
        d = _advance(symbols, steps, trail, place, d)
    for lane in range(1, 4 if quarter else 0):
        for place in range(lane * quarter, len(trail)):
            guess = trail[at(place)]
            if _advance(symbols, steps, trail, place, trail[at(place - 1)]) == guess:
                break


@step
def _advance(
    symbols: np.ndarray, steps: np.ndarray, trail: np.ndarray, place: int, entry: np.uint32
) -> np.uint32:
    entry = trail[at(place)] = steps[at((entry & 0xFFFF) * ROW + symbols[at(place)])]
    return entry


@kernel
def _walk_back(trail: np.ndarray, last_tokens: np.ndarray, ids: np.ndarray) -> int:
    """Write the tokens at the end of `ids`, and return where they start."""
    place, first = len(trail) - 1, len(ids)
    while place >= 0:
        entry = wide(trail[at(place)])
        first -= 1
        ids[at(first)] = last_tokens[at(entry & 0xFFFF)]
        place -= entry >> 16
    return first
