"""Documents as the learner takes them: words spelt in symbols, with how often each occurs."""

from collections.abc import Iterable

import numpy as np

from bese.alphabets.alphabet import LONGEST_SPELLING, Alphabet
from bese.bpe.jit import at, kernel, load64, pack, store64
from bese.bpe.learner import GAP, SpeltWords


def count_bytes(data: np.ndarray) -> np.ndarray:
    counts = np.zeros(256, np.int64)
    _count_bytes(data, counts)
    return counts


@kernel
def _count_bytes(data: np.ndarray, counts: np.ndarray) -> None:
    for place in range(len(data)):
        counts[data[at(place)]] += 1


def spell_words(counts: Iterable[tuple[bytes, int]], alphabet: Alphabet) -> SpeltWords:
    """The corpus of (word, count) pairs. Unsplit text has whole documents for words."""
    # Words that occur once go last, where they need no weights.
    ordered = sorted(counts, key=lambda item: item[1] == 1)
    repeats = np.array([count for _, count in ordered if count != 1], np.int64)
    data, edges = pack([word for word, _ in ordered])
    size = int(count_bytes(data[: edges[-1]]) @ alphabet.widths) + len(edges)
    symbols = np.full(size + LONGEST_SPELLING, GAP, np.uint16)
    spans = np.empty(len(ordered), np.int64)
    _spell(data, edges, alphabet.table, alphabet.widths, symbols, spans)
    return SpeltWords(symbols[:size], np.repeat(repeats, spans[: len(repeats)]))


@kernel
def _spell(
    data: np.ndarray,
    edges: np.ndarray,
    table: np.ndarray,
    widths: np.ndarray,
    symbols: np.ndarray,
    spans: np.ndarray,
) -> None:
    size = 0
    for word in range(len(spans)):
        start = size
        symbols[size] = GAP
        size += 1
        for byte in data[edges[word] : edges[word + 1]]:
            store64(symbols, size, load64(table[byte], 0))
            store64(symbols, size + 4, load64(table[byte], 4))
            size += widths[byte]
        spans[word] = size - start
    symbols[size] = GAP
