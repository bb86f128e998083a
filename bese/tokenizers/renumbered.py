"""Byte-level BPE under another program's ids, as a GPT-2-style file defines it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bese.alphabets.bytewise import byte_alphabet
from bese.bpe.encoder import Encoder
from bese.errors import BeseError
from bese.tokenizers.bpe import Merges, count_token_bytes
from bese.tokenizers.contract import MAX_VOCAB_SIZE, Tokenizer
from bese.tokenizers.vocabulary import FIRST_BYTE, renumbered_file, token_pieces

MOST_TEXT = 1 << 28  # bytes in all tokens together


class RenumberedTokenizer(Tokenizer):
    """Inside, tokens are numbered as the engine needs: 0, the 256 bytes, then merge by merge.

    `ids` gives each of those its public id, with BOS in the place of 0. `unmerged` has the text of
    public ids that no merge makes; they decode, but text never yields them. All others are special.
    """

    def __init__(
        self,
        merges: Merges,
        ids: Sequence[int],
        unmerged: Mapping[int, bytes],
        vocab_size: int,
        split_words: bool,
    ) -> None:
        self.alphabet = replace(byte_alphabet(FIRST_BYTE), split="words" if split_words else "none")
        counts = count_token_bytes(self.alphabet.symbol_bytes, self.alphabet.text_symbols, merges)
        every_id = [*ids, *unmerged]
        if (
            len(ids) != len(counts)
            or vocab_size > MAX_VOCAB_SIZE
            or len(set(every_id)) != len(every_id)
            or not all(type(token) is int and 0 <= token < vocab_size for token in every_id)
        ):
            raise BeseError("its tokens do not each have one id of their own")
        if sum(counts) > MOST_TEXT:
            raise BeseError("its tokens are impossibly long")
        self._pieces = token_pieces(merges, ids, unmerged, vocab_size)
        super().__init__("gpt2", True, ids[0], [len(piece) for piece in self._pieces])
        self.merges = np.array(merges, np.uint16).reshape(-1, 2)
        self.ids = np.array(ids, np.uint16)
        self._unmerged = dict(unmerged)
        self._encoder = Encoder(self.alphabet, self.merges, self.ids)

    def to_bytes(self) -> bytes:
        parts = self.merges.tolist(), self.ids.tolist(), self._unmerged, self.vocab_size
        return renumbered_file(*parts, self.alphabet.split == "words")

    def _encode(self, documents: list[bytes]) -> np.ndarray:
        return self._encoder.encode(documents)

    def _decode(self, ids: np.ndarray) -> bytes:
        return b"".join(map(self._pieces.__getitem__, ids.tolist()))
