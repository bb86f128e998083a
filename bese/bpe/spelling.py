"""One word's bytes to symbols, with the marks of its case where the alphabet has them.

Two or more capitals that no small letter follows get one mark for all. Any other capital gets the
mark for one. Both stand before the letter, and before a space that precedes it.
"""

from typing import NamedTuple

import numpy as np

from bese.alphabets.alphabet import LONGEST_SPELLING, Alphabet
from bese.alphabets.case import SPACE
from bese.bpe.jit import at, step, store64, wide

FIRST_CAPITAL, FIRST_SMALL, LETTERS = ord("A"), ord("a"), 26
SPARE = LONGEST_SPELLING + 2  # symbols that `spell` may write past a word's end


class Speller(NamedTuple):
    table: np.ndarray  # (256, 2) uint64: each byte's eight symbols
    widths: np.ndarray
    one_capital: int  # the marks' symbols; 0 if the alphabet has none
    all_capitals: int
    mark_width: int = 1  # with 2, a zero follows each mark

    @classmethod
    def of(cls, alphabet: Alphabet) -> "Speller":
        return cls(alphabet.table.view(np.uint64), alphabet.widths, *alphabet.case_marks or (0, 0))


@step
def _is_letter(first: int, data: np.ndarray, place: int, end: int) -> bool:
    return place < end and first <= data[at(place)] < first + LETTERS


@step
def _is_in_run(data: np.ndarray, place: int, end: int) -> bool:
    """Whether this is a capital that no small letter follows."""
    return _is_letter(FIRST_CAPITAL, data, place, end) and not _is_letter(
        FIRST_SMALL, data, place + 1, end
    )


@step
def spell(speller: Speller, data: np.ndarray, start: int, end: int, symbols: np.ndarray) -> int:
    """The number of symbols written to `symbols`, or -1 if they do not fit."""
    size, amid_capitals = wide(0), False
    for place in range(start, end):
        if size > len(symbols) - SPARE:
            return -1
        if not (speller.one_capital and _is_letter(FIRST_CAPITAL, data, place, end)):
            amid_capitals = False
        elif not (amid_capitals and _is_in_run(data, place, end)):
            amid_capitals = _is_in_run(data, place + 1, end)
            mark = speller.all_capitals if amid_capitals else speller.one_capital
            spaced = wide(place > start and data[at(place - 1)] == SPACE)
            symbols[at(size - spaced)], symbols[at(size - spaced + 1)] = mark, 0
            size += speller.mark_width
            if spaced:
                symbols[at(size - 1)] = np.uint16(speller.table[SPACE, 0])
        byte = data[at(place)]
        store64(symbols, size, speller.table[byte, 0])
        store64(symbols, size + 4, speller.table[byte, 1])
        size += speller.widths[byte]
    return size
