"""Merges that can be made while spelling, such as that of a BESE letter's group and position."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from bese.alphabets.alphabet import Alphabet


def take_shortcuts(alphabet: Alphabet, merges: np.ndarray) -> tuple[Alphabet, list[int]]:
    """The alphabet with some merged tokens in its spellings, and those tokens. No id changes.

    A merge qualifies if its pair stands only inside spellings, and no earlier merge can take
    either part away.
    """
    openers = {code[0] for code in alphabet.spellings} | {*(alphabet.case_marks or ())}
    inner = {
        pair for code in alphabet.spellings for pair in pairwise(code) if pair[1] not in openers
    }
    taken: dict[tuple[int, ...], int] = {}
    lefts, rights = set(), set()
    for token, (left, right) in enumerate(merges.tolist() if inner else [], alphabet.size):
        if (left, right) in inner and left not in rights and right not in lefts:
            taken[left, right] = token
        lefts.add(left)
        rights.add(right)
    # In BESE, such a pair always ends its spelling.
    spellings = tuple(
        (*code[:-2], taken[code[-2:]]) if code[-2:] in taken else code
        for code in alphabet.spellings
    )
    return replace(alphabet, spellings=spellings), list(taken.values())
