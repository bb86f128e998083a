"""Encoding in plain Python: the ids of bese's compiled loops, far more slowly."""

import heapq
import json
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from bese.alphabets.alphabet import BOS
from bese.alphabets.bytewise import byte_alphabet
from bese.alphabets.kinds import alphabet_of

# {L}, {N} and {S} stand for Unicode's letters, numbers and white space.
WORD_PATTERNS = {
    "words": "'s|'t|'re|'ve|'m|'ll|'d| ?[{L}]+| ?[{N}]+| ?[^{S}{L}{N}]+|[{S}]+(?![^{S}])|[{S}]+",
    "marked-words": "[ '\u2019]?[{L}]+| ?[{N}]| ?[^{S}{L}{N}]+(?: ?[A-Z][{L}]*)?"
    "|[{S}]+(?![^{S}])|[{S}]+",
    "after-space": "[^ ]* |[^ ]+",
    "none": "(?s).+",
}
CASE = re.compile(rb"(?s) ?(?:([A-Z])(?![A-Z](?![a-z]))|([A-Z]{2,})(?![a-z]))|.")
CODE_PARTS = re.compile(
    rb"(?s)_+|[-!%&*+./:<=>?^|~]+|[A-Z](?:[A-Z](?![a-z]))*[a-z0-9\x80-\xff]*|[a-z0-9\x80-\xff]+|."
)
LONGEST_CACHED = 64


def apply_merges(symbols: list[int], merged: dict[tuple[int, int], int]) -> list[int]:
    """The earliest merge first, and of equal ones the leftmost. No text has symbol 0."""
    tokens = [*symbols, 0]
    before, after = [*range(-1, len(symbols))], [*range(1, len(symbols) + 2)]
    queue: list[tuple[int, int]] = []

    def offer(place: int) -> None:
        if place >= 0 and (new := merged.get((tokens[place], tokens[after[place]]))):
            heapq.heappush(queue, (new, place))

    for place in range(len(symbols)):
        offer(place)
    while queue:
        new, place = heapq.heappop(queue)
        right = after[place]
        if merged.get((tokens[place], tokens[right])) == new:
            tokens[place], tokens[right] = new, 0
            after[place], before[after[right]] = after[right], place
            offer(before[place])
            offer(place)
    return [token for token in tokens if token]


class PlainEncoder:
    """For any of our JSON tokenizers. `classes` has L, N and S, as the insides of `[...]`."""

    def __init__(self, blob: bytes, classes: dict[str, str]) -> None:
        content: dict[str, Any] = json.loads(blob)
        self.alphabet = alphabet_of(content) or replace(
            byte_alphabet(len(content.get("specials", [BOS]))),
            split="words" if content.get("split_words") else "none",
        )
        anchors = enumerate(content.get("anchors", []), self.alphabet.size)
        self.anchors = {word.encode(): symbol for symbol, (_, word) in anchors}
        self.longest_anchor = max(map(len, self.anchors), default=0)
        merges = enumerate(content["merges"], self.alphabet.size + len(self.anchors))
        self.merged = {(left, right): new for new, (left, right) in merges}
        runs = content.get("id_runs", [(0, 65_536)])
        self.names = [token for first, count in runs for token in range(first, first + count)]
        self.pattern = re.compile(WORD_PATTERNS[self.alphabet.split].format(**classes))
        self.known_word = lru_cache(2**20)(self.word)

    def encode(self, document: bytes) -> list[int]:
        """Without BOS."""
        text = (self.alphabet.normalize or bytes)(document).decode()
        ids: list[int] = []
        for word in self.pattern.findall(text):
            ids += self.known_word(word) if len(word) <= LONGEST_CACHED else self.word(word)
        return ids

    def word(self, word: str) -> list[int]:
        symbols = self.with_anchors(word.encode()) if self.anchors else self.spell(word.encode())
        return [self.names[token] for token in apply_merges(symbols, self.merged)]

    def spell(self, word: bytes) -> list[int]:
        spellings, marks = self.alphabet.spellings, self.alphabet.case_marks
        if not marks:
            return [symbol for byte in word for symbol in spellings[byte]]
        symbols = []
        for found in CASE.finditer(word):
            symbols += [marks[found.lastindex - 1]] if found.lastindex else []
            symbols += [symbol for byte in found[0] for symbol in spellings[byte]]
        return symbols

    def with_anchors(self, text: bytes) -> list[int]:
        """CUTE's first layer: the longest anchor that starts and ends where parts meet."""
        parts, symbols, done = CODE_PARTS.findall(text), [], 0
        while done < len(parts):
            best, word = (done + 1, self.spell(parts[done])), b""
            for end in range(done + 1, len(parts) + 1):
                if len(word := word + parts[end - 1]) > self.longest_anchor:
                    break
                best = (end, [self.anchors[word]]) if word in self.anchors else best
            done = best[0]
            symbols += best[1]
        return symbols
