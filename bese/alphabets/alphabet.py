"""The description of an alphabet, and the tables that compiled loops read it from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from string import ascii_uppercase
from typing import Literal

import numpy as np

from bese.alphabets.case import with_case

BOS, EOS = 1, 2  # pad is 0
LONGEST_SPELLING = 8  # symbols a byte

Split = Literal["none", "words", "marked-words", "after-space"]


@dataclass(frozen=True)
class Alphabet:
    """Symbols are the first ids of a vocabulary. No byte is spelt with symbol 0.

    No spelling starts another, so symbols read back one way. Where bytes share a spelling, it
    reads back as the one named in `preferred`. With `case_marks`, a capital shares its small
    letter's spelling, and a mark before its word tells the two apart.
    """

    kind: str
    spellings: tuple[tuple[int, ...], ...]  # by byte
    symbol_bytes: tuple[int, ...]  # by symbol; over any spelling they add up to 1
    split: Split = "none"  # where merges must stop
    preferred: bytes = b""
    normalize: Callable[[bytes], bytes] | None = None
    settings: Mapping[str, object] = field(default_factory=dict)  # what a file adds to `kind`
    case_marks: tuple[int, int] | None = None  # the symbols for one capital, and for all capitals

    @property
    def size(self) -> int:
        return len(self.symbol_bytes)

    @property
    def lossless(self) -> bool:
        marked = len(ascii_uppercase) if self.case_marks else 0
        return self.normalize is None and len(set(self.spellings)) + marked == 256

    @property
    def text_symbols(self) -> set[int]:
        return {symbol for code in [*self.spellings, self.case_marks or ()] for symbol in code}

    @cached_property
    def table(self) -> np.ndarray:
        """(256, LONGEST_SPELLING): each byte's symbols, padded with zeros."""
        padded = [(*code, *[0] * (LONGEST_SPELLING - len(code))) for code in self.spellings]
        return np.array(padded, np.uint16)

    @cached_property
    def widths(self) -> np.ndarray:
        """(256,): how many symbols each byte takes."""
        return np.array([len(code) for code in self.spellings], np.uint8)

    @cached_property
    def reader(self) -> np.ndarray:
        """(states, symbols): the next state, or `~(next state << 8 | byte)` where a spelling ends.

        0 is the start. A symbol that cannot go on from a state is read as at the start, and one
        that cannot start a spelling is skipped. So any symbols can be read, as sampled ones must.
        """
        states: dict[tuple[int, ...], int] = {(): 0}
        for code in self.spellings:
            for length in range(1, len(code)):
                states.setdefault(code[:length], len(states))
        steps = np.zeros((len(states), self.size), np.int16)
        for byte in [*range(256), *self.preferred]:
            code = self.spellings[byte]
            for length, symbol in enumerate(code):
                steps[states[code[:length]], symbol] = states.get(code[: length + 1], ~byte)
        steps = np.where(steps == 0, steps[0], steps)
        return with_case(steps, self.case_marks, EOS + 1) if self.case_marks else steps
