"""Judging training documents: leaks from validation, quality, and difficulty."""

import hashlib

MIN_WORDS = 50
MIN_DISTINCT_SHARE = 0.25

_OPENING = 48
_SLICE = 1 << 20


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())


def _opening(document: bytes) -> int:
    end = 2 * _OPENING
    while True:
        start = _squeezed(document[:end].decode(errors="ignore"))  # a character may be cut
        if len(start) >= _OPENING or end >= len(document):
            return hash(start[:_OPENING])
        end *= 4


def _digest(document: bytes) -> bytes:
    text, digest = document.decode(), hashlib.sha256()
    for start in range(0, len(text), _SLICE):
        digest.update(_squeezed(text[start : start + _SLICE]).encode())
    return digest.digest()[:16]


class LeakIndex:
    """A set of documents, in UTF-8, in which case and white space do not count.

    Few training documents open as a validation document does, so few are read to their end.
    """

    def __init__(self) -> None:
        self._openings: set[int] = set()
        self._digests: set[bytes] = set()

    def add(self, text: bytes) -> None:
        self._openings.add(_opening(text))
        self._digests.add(_digest(text))

    def __contains__(self, text: bytes) -> bool:
        return _opening(text) in self._openings and _digest(text) in self._digests


class Wording:
    """A document's words, counted once for both the filter and the order."""

    def __init__(self, text: str) -> None:
        self._text, self._words = text, text.lower().split()
        self._distinct_share = len(set(self._words)) / max(1, len(self._words))

    def is_low_quality(self) -> bool:
        """BESE's published filter: too short, or too repetitive."""
        return len(self._words) < MIN_WORDS or self._distinct_share < MIN_DISTINCT_SHARE

    def difficulty(self) -> float:
        """From 0 to 1: the mean of word length, share of distinct words and sentence length."""
        word_length = len("".join(self._words)) / max(1, len(self._words))
        sentence_length = len(self._words) / max(1, sum(map(self._text.count, ".?!")))
        return (min(word_length / 10, 1) + self._distinct_share + min(sentence_length / 50, 1)) / 3
