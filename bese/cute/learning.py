"""The second layer: merges over the substituted text."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np

from bese.alphabets.alphabet import BOS
from bese.bpe.learner import GAP, Limits, SpeltWords, learn_merges
from bese.bpe.substitution import build_substitution
from bese.cute.config import Config
from bese.tokenizers.cute import SPECIAL_OPENING


def learn(texts: list[bytes], anchors: Sequence[str], config: Config) -> Iterator[tuple[int, int]]:
    """Merges may span words and lines. They end where no pair is left that stands twice."""
    specials = len(config.specials)
    symbols = build_substitution(anchors, specials).apply(texts)
    symbols[symbols == BOS] = GAP
    first, second = (specials + byte for byte in SPECIAL_OPENING.encode())
    opens = (symbols[:-1] == first) & (symbols[1:] == second)
    symbols = np.insert(symbols, np.flatnonzero(opens) + 1, GAP)
    del opens

    loads = [(0, 0)] * specials + [(1, 0)] * 256 + [(len(word), 1) for word in anchors]
    most = config.longest_token, config.longest_token if config.join_anchors else 1
    limits = Limits(np.array(loads, np.int64), np.array(most, np.int64))
    found = learn_merges(
        SpeltWords(symbols, np.empty(0, np.int64)), len(loads), config.vocab_size, limits
    )
    return ((left, right) for left, right, _ in takewhile(lambda merge: merge[2] > 1, found))
