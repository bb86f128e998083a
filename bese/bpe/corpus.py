"""Documents as the learner takes them: words spelt in symbols, with how often each occurs."""

from collections.abc import Iterable

import numpy as np

from bese.alphabets.alphabet import Alphabet
from bese.bpe.jit import at, kernel, pack
from bese.bpe.learner import GAP, SpeltWords
from bese.bpe.spelling import FIRST_CAPITAL, LETTERS, SPARE, Speller, spell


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
    del ordered
    # A gap follows each mark, so that no token joins a mark to the word that it is for.
    speller = Speller.of(alphabet)._replace(mark_width=2)
    byte_counts = count_bytes(data[: edges[-1]])
    marks = int(byte_counts[FIRST_CAPITAL:][:LETTERS].sum()) if alphabet.case_marks else 0
    room = int(byte_counts @ alphabet.widths) + speller.mark_width * marks + len(edges)
    symbols = np.full(room + SPARE, GAP, np.uint16)
    spans = np.empty(len(edges) - 1, np.int64)
    size = _spell_each(speller, data, edges, symbols, spans)
    return SpeltWords(symbols[:size], np.repeat(repeats, spans[: len(repeats)]))


@kernel
def _spell_each(
    speller: Speller, data: np.ndarray, edges: np.ndarray, symbols: np.ndarray, spans: np.ndarray
) -> int:
    size = 1
    for word in range(len(spans)):
        spans[word] = 1 + spell(speller, data, edges[word], edges[word + 1], symbols[size:])
        size += spans[word]
        symbols[size - 1] = GAP
    return size
