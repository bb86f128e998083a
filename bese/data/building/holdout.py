"""Choosing the validation text where none is named: a share of the bytes."""

import re
from array import array
from collections.abc import Iterable

SLACK = 0.25  # whole documents may miss the share by this part of it
LONG = 1024  # bytes. A shorter document is cut only if it is the only one.


class HoldOut:
    """Whole documents at even steps. If those are too few, also the end of the longest one."""

    def __init__(self, document_sizes: Iterable[int], share: float) -> None:
        sizes = array("q", document_sizes)
        target = share * sum(sizes)
        # Longer documents have no part in the steps, so that a note beside a book is trained on.
        largest = (1 + SLACK) * target
        most = (1 + SLACK) * share * sum(size for size in sizes if size <= largest)
        self._whole: set[int] = set()
        held = seen = 0
        for index, size in enumerate(sizes):
            if size and held <= share * seen and held + size <= most:
                self._whole.add(index)
                held += size
            seen += size * (size <= largest)
        self._cut, self._cut_bytes = -1, max(1, round(target - held))
        if held < (1 - SLACK) * target:
            left = [index for index, size in enumerate(sizes) if size and index not in self._whole]
            longest = max(left, key=sizes.__getitem__)
            if sizes[longest] >= LONG or (len(left) == 1 and not held):
                self._cut = longest
            elif not held:
                self._whole.add(min(left, key=sizes.__getitem__))

    def split(self, index: int, text: bytes) -> tuple[bytes | None, bytes | None]:
        """What training gets of a document in UTF-8, and what validation gets."""
        if index == self._cut and (place := cut_place(text, self._cut_bytes)):
            return text[:place], text[place:]
        return (None, text) if index in self._whole else (text, None)


def cut_place(text: bytes, size: int) -> int:
    """About `size` bytes before the end: after a line, or else a word, or else a character."""
    end = len(text.rstrip())
    size = min(size, end - 1)
    first, last = max(0, end - size - max(size, LONG)), end - (size + 1) // 2
    for boundary in (rb"\n", rb"\s", rb"(?s).(?=[^\x80-\xbf])"):
        if places := [found.end() for found in re.compile(boundary).finditer(text, first, last)]:
            return min(places, key=lambda place: abs(end - size - place))
    return 0
