"""Reading case marks: a mark stands before a word and its space, and the letters follow small."""

import numpy as np

SPACE = ord(" ")
# What the next small letter becomes. The two that follow a mark last across spaces.
SMALL, ONE_CAPITAL, ALL_CAPITALS, AMID_CAPITALS = MODES = range(4)


def with_case(steps: np.ndarray, marks: tuple[int, int], specials: int) -> np.ndarray:
    """An `Alphabet.reader` of small letters, made to obey the marks for one and for all capitals.

    State s in mode m becomes state `len(MODES) * s + m`. A special symbol forgets the mode.
    """
    readers = []
    for mode in MODES:
        ends = np.array([~_read(byte, mode) for byte in range(256)], np.int16)
        reader = np.where(steps < 0, ends[np.maximum(~steps, 0)], len(MODES) * steps + mode)
        reader[:, :specials] = SMALL
        reader[:, marks] = ONE_CAPITAL, ALL_CAPITALS
        readers.append(reader)
    return np.stack(readers, axis=1).reshape(-1, steps.shape[1]).astype(np.int16)


def _read(byte: int, mode: int) -> int:
    """`next mode << 8 | the byte in its case`."""
    if mode != SMALL and bytes([byte]).islower():
        return (SMALL if mode == ONE_CAPITAL else AMID_CAPITALS) << 8 | byte - 32
    return (mode if byte == SPACE and mode != AMID_CAPITALS else SMALL) << 8 | byte
