"""A tokenizer made of an alphabet and merges."""

from collections.abc import Iterable, Sequence

import numpy as np

from bese.alphabets.alphabet import BOS, Alphabet
from bese.bpe.encoder import Encoder
from bese.errors import BeseError
from bese.tokenizers.contract import MAX_VOCAB_SIZE, Tokenizer
from bese.tokenizers.envelope import seal
from bese.tokenizers.texts import LONGEST_DOCUMENT

Merges = Sequence[Sequence[int]]


class BpeTokenizer(Tokenizer):
    """Loading, saving and counting bytes need only numpy. The compiled loops load on first use."""

    def __init__(self, alphabet: Alphabet, merges: Merges) -> None:
        counts = count_token_bytes(alphabet.symbol_bytes, alphabet.text_symbols, merges)
        super().__init__(alphabet.kind, alphabet.lossless, BOS, counts)
        self.alphabet = alphabet
        self.merges = np.array(merges, np.uint16).reshape(-1, 2)
        self._encoder = Encoder(alphabet, self.merges)

    def to_bytes(self) -> bytes:
        return seal({"kind": self.kind, **self.alphabet.settings, "merges": self.merges.tolist()})

    def _encode(self, documents: list[bytes]) -> np.ndarray:
        return self._encoder.encode(documents)

    def _decode(self, ids: np.ndarray) -> bytes:
        from bese.bpe.decoding import decode

        return decode(ids, self.alphabet, self.merges, int(self.token_bytes[ids].sum()))


def count_token_bytes(
    symbol_bytes: Sequence[int], text_symbols: Iterable[int], merges: Merges
) -> list[int]:
    """The bytes of each token. It checks the merges too, as the compiled loops check nothing."""
    if len(symbol_bytes) + len(merges) > MAX_VOCAB_SIZE:
        raise BeseError(f"it has more than {MAX_VOCAB_SIZE:,} tokens")
    counts = list(symbol_bytes)
    lengths = [1] * len(symbol_bytes)
    usable = set(text_symbols)
    seen = set()
    for token, merge in enumerate(merges, len(symbol_bytes)):
        left, right = merge
        if not (type(left) is type(right) is int and left in usable and right in usable):
            raise BeseError(f"token {token} does not join two earlier tokens of text")
        if (left, right) in seen:
            raise BeseError(f"token {token} repeats an earlier merge")
        seen.add((left, right))
        usable.add(token)
        counts.append(counts[left] + counts[right])
        lengths.append(lengths[left] + lengths[right])
        if counts[token] > LONGEST_DOCUMENT or lengths[token] >= 1 << 31:
            raise BeseError(f"token {token} is longer than any document")
    return counts
