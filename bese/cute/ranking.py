"""Choosing the anchors: count the words, and rank them by the tokens that they would save."""

from collections import Counter
from collections.abc import Callable, Iterable

from bese.alphabets.code_words import ANCHOR, looks_random, parts, word_cuts
from bese.bpe.counting import count_between_cuts
from bese.compare.peers import load_encoding
from bese.data.reading.records import note
from bese.errors import BeseError
from bese.parallel import map_in_order
from bese.tokenizers.cute import SPECIAL_OPENING

Cost = Callable[[str], int]


def load_baseline(name: str | None) -> tuple[str, Cost]:
    """The baseline's name, and what a word costs in it. Without one, each byte costs a token."""
    if name != "none":
        try:
            encoding = load_encoding("cl100k_base")
            return "cl100k", lambda word: len(encoding.encode_ordinary(word))
        except BeseError as error:
            if name is not None:
                raise BeseError(f"{error} Or set the baseline to none.") from None
            note(f"ranking words with no baseline: {error}")
    return "none", len


def count_words(batches: Iterable[list[bytes]], workers: int) -> Counter[str]:
    """Identifiers and operators of two ASCII characters or more."""
    cuts = word_cuts()

    def count(batch: list[bytes]) -> dict[bytes, int]:
        counts: dict[bytes, int] = {}
        count_between_cuts(batch, cuts, counts)
        return counts

    total: Counter[bytes] = Counter()
    for counts in map_in_order(count, batches, workers):
        total.update(counts)
    words = ((word.decode("latin-1"), count) for word, count in total.items())
    return Counter({word: count for word, count in words if ANCHOR.fullmatch(word)})


def rank_words(counts: Counter[str], cost: Cost, part_weight: float, longest: int) -> list[str]:
    """The words that save something, best first. Equal ones are in alphabetical order."""
    whole = Counter({word: count for word, count in counts.items() if not looks_random(word)})
    inside: Counter[str] = Counter()
    for word, count in whole.items():
        for part in parts(word):
            inside[part] += count
    ranked = []
    for word in whole.keys() | inside.keys():
        frequency = whole[word] + part_weight * inside[word]
        fit = len(word) <= longest and ANCHOR.fullmatch(word) and SPECIAL_OPENING not in word
        if frequency > 1 and fit and (word in whole or not looks_random(word)):
            ranked.append((-frequency * max(0, cost(word) - 1), word))
    return [word for loss, word in sorted(ranked) if loss < 0]
