"""Judging training documents: leaks from validation, quality, and difficulty."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from bese.data.building.leaks import LeakIndex

MIN_WORDS = 50
MIN_DISTINCT_SHARE = 0.25

# Verdicts. All but the first are keys of the manifest, as the bytes of the passages are.
KEPT, LEAKED, PASSAGES, LOW_QUALITY = "kept", "leaked", "passages", "low_quality"
PASSAGE_BYTES = "passage_bytes"
CRLF_BYTES = "crlf_bytes"  # of the kept documents that have such line ends
COUNTS = LEAKED, LOW_QUALITY, PASSAGES, PASSAGE_BYTES


class Judged(NamedTuple):
    """A document, or a part of one that had a passage cut out."""

    verdict: str
    raw: bytes
    text: bytes  # normalised
    difficulty: float = 0  # only if the order needs it


@dataclass
class Screen:
    leaks: LeakIndex
    normalize: Callable[[Sequence[bytes]], list[bytes]]
    leak_check: bool
    quality_filter: bool
    easy_to_hard: bool
    cuts_passages: bool = True  # not so for the shards of prepare's version 1

    def judge(self, raw: Sequence[bytes], texts: Sequence[bytes]) -> Iterator[Judged]:
        """`texts` are `raw`, normalised. What lies either side of a passage is a document."""
        split = self.leaks.split(texts) if self.leak_check and self.cuts_passages else {}
        for place, text in enumerate(texts):
            if place not in split or text in self.leaks:
                yield self._whole(raw[place], text)
                continue
            for number, part in enumerate(split[place]):
                if number % 2:
                    yield Judged(PASSAGES, part, part)
                elif part.strip():
                    yield self._whole(part, *self.normalize([part]))

    def _whole(self, raw: bytes, text: bytes) -> Judged:
        if self.leak_check and text in self.leaks:
            return Judged(LEAKED, raw, text)
        if not (self.quality_filter or self.easy_to_hard):
            return Judged(KEPT, raw, text)
        wording = Wording(text.decode())
        if self.quality_filter and wording.is_low_quality():
            return Judged(LOW_QUALITY, raw, text)
        return Judged(KEPT, raw, text, wording.difficulty() if self.easy_to_hard else 0)

    def counts(self) -> dict[str, int | None]:
        """For the manifest, before any document: 0, or None for what is not looked for."""
        cuts = self.leak_check and self.cuts_passages
        counted = zip(COUNTS, (self.leak_check, self.quality_filter, cuts, cuts), strict=True)
        return {key: 0 if wanted else None for key, wanted in counted} | {CRLF_BYTES: 0}


def add_counts(counts: dict[str, Any], judged: Iterable[Judged]) -> None:
    for each in judged:
        if each.verdict != KEPT:
            counts[each.verdict] += 1
        elif b"\r" in each.text and b"\r\n" in each.text:  # the first search is far faster
            counts[CRLF_BYTES] += len(each.text)
        if each.verdict == PASSAGES:
            counts[PASSAGE_BYTES] += len(each.text)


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
