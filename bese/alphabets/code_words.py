"""What a word of code is, and where its parts meet."""

import re
import string

import numpy as np

UPPER = string.ascii_uppercase.encode()
LOWER = string.ascii_lowercase.encode()
# Digits and the bytes of other scripts go on a part as small letters do: `int32`, `naïve`.
SMALL = LOWER + string.digits.encode() + bytes(range(0x80, 0x100))
OPERATOR = b"!%&*+-./:<=>?^|~"
# Neighbours that belong to one part. So do two capitals, unless a small letter follows: HTTPServer.
JOINED = ((SMALL + UPPER, SMALL), (b"_", b"_"), (OPERATOR, OPERATOR))

ANCHOR = re.compile(rf"[A-Za-z_][A-Za-z0-9_]+|[{re.escape(OPERATOR.decode())}]{{2,}}")
_PART = re.compile(r"[A-Z]+(?![a-z])(?:[0-9][a-z0-9]*)?|[A-Z]?[a-z0-9]+")
_RUN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_HEX = re.compile(r"_*(?:0?x)?(?:(?=.*\d)[0-9a-f]{4,}|[a-f]{8,})_*", re.IGNORECASE)


def pair_table(*pairs: tuple[bytes, bytes]) -> np.ndarray:
    """[a, b]: whether one of the pairs of sets holds the bytes a and b."""
    table = np.zeros((256, 256), np.bool_)
    for before, after in pairs:
        table[np.ix_(list(before), list(after))] = True
    return table


def word_cuts() -> np.ndarray:
    """For `bese.bpe.splitting.split`: it leaves identifiers and runs of operator marks whole."""
    letters = SMALL + UPPER + b"_"
    return (~pair_table((letters, letters), (OPERATOR, OPERATOR))).astype(np.uint8)


def parts(word: str) -> list[str]:
    """Those of a camelCase, snake_case or SCREAMING_CASE name. A plain word has none."""
    found = _PART.findall(word)
    return [] if found == [word] else found


def looks_random(word: str) -> bool:
    """Like a hash, a group of a UUID, or base64, whose runs of one case are about two long."""
    if _HEX.fullmatch(word):
        return True
    runs = _RUN.findall(word)
    size = sum(map(len, runs))
    if any(len(run) >= 16 and _HEX.fullmatch(run) for run in word.split("_")):
        return True
    mixed = word != word.lower() or len(runs) > 6
    short = 3.5 if size >= 20 and re.search(r"\d", word) else 2.6
    return size >= 10 and mixed and (size < short * len(runs) or "AAAAAA" in word)
