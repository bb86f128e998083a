"""From SentencePiece ids back to documents. The packed script holds this, so it stays small."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from bese.errors import BeseError

# What a normaliser makes of this text tells which one it is.
NORMALIZER_PROBE = " A\xa0 \ufb01\n\xbd\x01b "


class PieceDecoder:
    """Restores the exact bytes of SentencePiece documents, much faster than the library does."""

    kind = "sentencepiece"

    def __init__(self, blob: bytes, name: object) -> None:
        import sentencepiece

        self.blob, self.name = blob, name
        self.model = model = sentencepiece.SentencePieceProcessor()
        try:
            model.load_from_serialized_proto(blob)
        except (RuntimeError, ValueError):
            raise BeseError(
                f"{name} is not a SentencePiece .model. Name the shards' own."
            ) from None
        self.bos_id = model.bos_id()
        self.pieces = np.array([self._piece(i) for i in range(model.vocab_size())], object)
        # A dummy space before or after each document is no part of its text.
        self.before, _, self.after = self._join(model.encode("a")).partition(b"a")

    def _piece(self, i: int) -> bytes:
        piece = self.model.id_to_piece(i)
        if self.model.is_byte(i):
            return bytes([int(piece[1:-1], 16)])
        hidden = self.model.is_control(i) or self.model.is_unknown(i)
        return b"" if hidden else piece.replace("\u2581", " ").encode()

    def _join(self, ids: Any) -> bytes:
        # A model with no piece for the space mark spells it in three byte pieces.
        return b"".join(self.pieces[ids].tolist()).replace("\u2581".encode(), b" ")

    def text(self, ids: Any) -> bytes:
        return self._join(ids).removeprefix(self.before).removesuffix(self.after)

    def encoded_again(self, ids: np.ndarray) -> list[int]:
        if self.model.unk_id() in ids:
            return ids.tolist()
        return self.model.encode(self.text(ids).decode(errors="replace"))

    def normalization(self) -> str:
        """`challenge`, `none`, or `tokenizer` if the model has a normalisation of its own."""
        names = {"A fi 1\u20442b".encode(): "challenge", NORMALIZER_PROBE.encode(): "none"}
        return names.get(self.text(self.model.encode(NORMALIZER_PROBE)), "tokenizer")

    def is_cut(self, text: bytes) -> bool:
        """No document ends inside a character, nor in a space that the normaliser would trim."""
        try:
            text.decode()
        except UnicodeDecodeError as error:
            return error.reason == "unexpected end of data"
        return text.endswith(b" ") and self.normalization() == "challenge"


def split_documents(runs: Iterable[np.ndarray], bos_id: int) -> Iterator[np.ndarray]:
    """Each document's tokens, BOS first, from runs of tokens that may cut a document in two."""
    held: list[np.ndarray] = []
    for run in map(np.asarray, runs):
        first, *others = np.split(run, np.flatnonzero(run == bos_id))
        held += [first] * bool(len(first))
        for other in others:
            if held:
                yield np.concatenate(held)
            held = [other]
    if held:
        yield np.concatenate(held)
