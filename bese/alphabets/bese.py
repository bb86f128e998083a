"""The 40 symbols of BESE (Omer Bese), as published and in two forms that lose nothing."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

from bese.alphabets.alphabet import LONGEST_SPELLING, Alphabet
from bese.errors import BeseError

SINGLE_LETTERS = "etaoinsrhdl"
GROUPS = ("ufbz", "cwvj", "mykx", "gpq")
MARKS = " .,\n?'"
CAPITAL, FIRST_LETTER, FIRST_GROUP, FIRST_POSITION, FIRST_MARK = 3, 4, 15, 19, 23
OTHER, FIRST_DIGIT, SIZE = 29, 30, 40
ALL_CAPITALS = SIZE  # a 41st symbol, which only `words_alphabet` has

SYMBOL_BYTES = tuple(
    int(symbol >= FIRST_LETTER and not FIRST_GROUP <= symbol < FIRST_POSITION)
    for symbol in range(SIZE)
)
RADIX = len(GROUPS)  # the code after OTHER is written in the group symbols
LONGEST_CODE = LONGEST_SPELLING - 1


def _named_bytes() -> dict[int, tuple[int, ...]]:
    named: dict[int, tuple[int, ...]] = {}
    runs = (FIRST_LETTER, SINGLE_LETTERS), (FIRST_MARK, MARKS), (FIRST_DIGIT, "0123456789")
    for first, characters in runs:
        named |= {byte: (first + place,) for place, byte in enumerate(characters.encode())}
    for group, letters in enumerate(GROUPS):
        for place, byte in enumerate(letters.encode()):
            named[byte] = (FIRST_GROUP + group, FIRST_POSITION + place)
    return named


NAMED = _named_bytes()
CAPITALS = {byte: NAMED[byte + 32] for byte in range(ord("A"), ord("Z") + 1)}
ESCAPED = [byte for byte in range(256) if byte not in NAMED and byte not in CAPITALS]


def lossy_alphabet() -> Alphabet:
    """The published form. It drops case, joins both quotes, and reads OTHER back as `_`."""
    known = NAMED | CAPITALS | {ord('"'): NAMED[ord("'")]}
    spellings = tuple(known.get(byte, (OTHER,)) for byte in range(256))
    return Alphabet("bese-lossy", spellings, SYMBOL_BYTES, preferred=bytes(NAMED) + b"_")


def lossless_alphabet(code_lengths: str) -> Alphabet:
    """CAPITAL goes before a capital, and OTHER before a prefix code that names the byte.

    `code_lengths` has one digit for each byte in ESCAPED. The code is the canonical one: by
    length, then by byte, each word is the smallest that no earlier word starts.
    """
    lengths = [int(digit) if digit in "0123456789" else 0 for digit in code_lengths]
    if (
        len(lengths) != len(ESCAPED)
        or not all(1 <= length <= LONGEST_CODE for length in lengths)
        or sum(RADIX**-length for length in lengths) > 1
    ):
        raise BeseError("its code_lengths do not make a prefix code")
    known = NAMED | {byte: (CAPITAL, *code) for byte, code in CAPITALS.items()}
    word = previous = 0
    for length, byte in sorted(zip(lengths, ESCAPED, strict=True)):
        word *= RADIX ** (length - previous)
        digits = [word // RADIX**place % RADIX for place in reversed(range(length))]
        known[byte] = (OTHER, *(FIRST_GROUP + digit for digit in digits))
        word, previous = word + 1, length
    spellings = tuple(known[byte] for byte in range(256))
    return Alphabet("bese", spellings, SYMBOL_BYTES, settings={"code_lengths": code_lengths})


def words_alphabet(code_lengths: str) -> Alphabet:
    """The lossless form with merges inside words, and with case marked before a word's space."""
    lossless = lossless_alphabet(code_lengths)
    return replace(
        lossless,
        kind="bese-words",
        spellings=tuple(CAPITALS.get(byte, code) for byte, code in enumerate(lossless.spellings)),
        symbol_bytes=(*SYMBOL_BYTES, 0),
        split="marked-words",
        preferred=bytes(NAMED),
        case_marks=(CAPITAL, ALL_CAPITALS),
    )


def fit_code_lengths(byte_counts: Sequence[int]) -> str:
    """Huffman code lengths for ESCAPED. Rare bytes count for more until the longest word fits."""
    floor = 1
    while True:
        lengths = _huffman_lengths([max(byte_counts[byte], floor) for byte in ESCAPED])
        if max(lengths) <= LONGEST_CODE:
            return "".join(map(str, lengths))
        floor *= 2


def _huffman_lengths(counts: list[int]) -> list[int]:
    lengths = [0] * len(counts)
    trees = [(count, [leaf]) for leaf, count in enumerate(counts)]
    trees += [(0, [])] * ((1 - len(counts)) % (RADIX - 1))  # so that every join takes RADIX trees
    heapq.heapify(trees)
    while len(trees) > 1:
        lightest = [heapq.heappop(trees) for _ in range(RADIX)]
        leaves = [leaf for _, members in lightest for leaf in members]
        for leaf in leaves:
            lengths[leaf] += 1
        heapq.heappush(trees, (sum(count for count, _ in lightest), leaves))
    return lengths
