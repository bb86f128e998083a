"""Encoding a word at a time: from the cache if it is there, and else through the gate."""

import numpy as np

from bese.alphabets.alphabet import BOS, Alphabet
from bese.bpe import cache, merging
from bese.bpe.decoding import decode
from bese.bpe.jit import at, kernel, pack, wide
from bese.bpe.merging import Scratch
from bese.bpe.pairs import MergeTable, build_table
from bese.bpe.shortcuts import take_shortcuts
from bese.bpe.spelling import Speller, spell
from bese.bpe.splitting import find_cuts, split
from bese.errors import BeseError

USUAL_WORD = 1 << 14  # symbols; a longer word gets a workspace of its own


class WordEncoder:
    def __init__(
        self,
        alphabet: Alphabet,
        merges: np.ndarray,
        limits: np.ndarray | None = None,
        ids: np.ndarray | None = None,
    ) -> None:
        """`limits` come from `merging.gate_limits`. `ids` renames the tokens; `ids[0]` is BOS."""
        shortened, shortcuts = take_shortcuts(alphabet, merges)
        self._speller = Speller.of(shortened)
        self._table = build_table(alphabet.size, merges, shortcuts)
        self._cuts = find_cuts(alphabet, merges)
        self._limits = merging.gate_limits() if limits is None else limits
        self._names = (
            np.r_[BOS, 1 : alphabet.size + len(merges)].astype(np.uint16) if ids is None else ids
        )
        self._widest = int(alphabet.widths.max())
        self._idle: list[Scratch] = []
        self.forget()
        if alphabet.split != "none":
            self._encode_words(*pack(_short_tokens(alphabet, self._table)))

    def forget(self) -> None:
        """Empty the cache. Threads that are at work keep the old one until they finish."""
        self._cache, self._stored = cache.new_cache(), 0

    def encode(self, documents: list[bytes]) -> np.ndarray:
        """Ids with BOS before each document."""
        data, edges = pack(documents)
        return self._encode_words(data, split(data, edges, self._cuts))

    def _encode_words(self, data: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        bounds = bounds.astype(np.uint32, copy=False)
        ids = np.empty(len(data) * self._widest + len(bounds), np.uint16)
        try:
            usual = self._idle.pop()
        except IndexError:
            usual = merging.build_scratch(USUAL_WORD)
        tables = self._speller, self._table, self._limits, self._names, self._cache
        space, count = usual, 0
        while True:
            done, count, stored = _encode(data, bounds, *tables, space, ids, count)
            self._stored += stored
            bounds = bounds[done:]
            if len(bounds) == 1:
                break
            space = self._scratch_for(int(np.diff(bounds).max()))
        self._idle.append(usual)
        if self._stored > cache.ENTRIES * 3 // 4:
            self.forget()
        return ids[:count].copy()

    def _scratch_for(self, word_bytes: int) -> Scratch:
        if word_bytes * self._widest > merging.LONGEST_WORD:
            raise BeseError(
                f"a document has {word_bytes:,} bytes in a row with no place to cut. "
                "Split it into several documents."
            )
        return merging.build_scratch(word_bytes * self._widest)


def _short_tokens(alphabet: Alphabet, table: MergeTable) -> list[bytes]:
    """The text of the tokens that fit the cache. In split text, most words are one of them."""
    tokens = np.flatnonzero(table.lengths <= 2 * cache.LONGEST_KEY)
    newline = alphabet.spellings[ord("\n")]
    lines = np.column_stack([tokens, np.tile(newline, (len(tokens), 1))]).astype(np.uint16)
    most_bytes = int(table.lengths[lines].sum())
    pieces = decode(lines.ravel(), alphabet, table.merges[alphabet.size :], most_bytes).split(b"\n")
    if alphabet.case_marks:
        pieces += [piece.title() for piece in pieces]
    return [piece for piece in pieces if 0 < len(piece) <= cache.LONGEST_KEY]


@kernel
def _encode(
    data: np.ndarray,
    bounds: np.ndarray,
    speller: Speller,
    table: MergeTable,
    limits: np.ndarray,
    names: np.ndarray,
    known: np.ndarray,
    space: Scratch,
    ids: np.ndarray,
    count: int,
) -> tuple[int, int, int]:
    """Append to `ids[:count]` until a word is too long for the workspace.

    Return the words done, the new count, and how many words were offered to the cache.
    """
    stored = 0
    for first in range(0, len(bounds) - 1, cache.BLOCK):
        block = bounds[first : first + cache.BLOCK + 1]
        cache.prepare_keys(known, data, block, space.keys)
        word = wide(0)
        while True:
            word, count = cache.recall(known, space.keys, word, len(block) - 1, ids, count)
            if word == len(block) - 1:
                break
            start, end = wide(block[at(word)]), wide(block[at(word + 1)])
            size = spell(speller, data, start, end, space.tokens)
            if size < 0:
                return first + word, count, stored
            if size == 0:  # the empty word before a document
                space.tokens[0], size = 0, 1
            elif size <= merging.gate_limit(data, start, end, limits):
                size = merging.merge_by_passes(table, space, size)
            else:
                size = merging.merge_by_queue(table, space, size)
            for index in range(size):
                ids[at(count + index)] = space.tokens[at(index)] = names[space.tokens[at(index)]]
            if end - start <= cache.LONGEST_KEY and size <= cache.MOST_IDS:
                cache.remember(known, space.keys[word], space.tokens, size)
                stored += 1
            word, count = word + 1, count + size
    return len(bounds) - 1, count, stored
