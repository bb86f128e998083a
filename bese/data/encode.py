"""Documents to tokens, with what a score needs: the bytes, and whether it is lossy."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bese.data.normalize import batch_normalizer
from bese.errors import BeseError
from bese.tokenizers.contract import Tokenizer
from bese.tokenizers.pieces import PieceDecoder, split_documents
from bese.tokenizers.texts import Text, to_utf8

BATCH_CHARACTERS = 2_000_000
BATCH_DOCUMENTS = 16_384


@dataclass(frozen=True, eq=False)
class Encoded:
    tokens: np.ndarray  # BOS before each document
    bytes: int  # UTF-8 bytes of the text after normalisation
    lossless: bool  # the tokens restore that very text
    documents: int


class DocumentEncoder:
    """A tokenizer behind a normalisation. Threads may share one."""

    def __init__(self, tokenizer: Tokenizer, normalization: str) -> None:
        self.tokenizer = tokenizer
        self.normalize = batch_normalizer(normalization)
        self._pieces, self._takes_raw = None, False
        if tokenizer.kind == "sentencepiece":
            self._pieces = PieceDecoder(tokenizer.to_bytes(), "the tokenizer")
            # Normalising twice can change a text twice, so a model that does it gets the raw text.
            self._takes_raw = self._pieces.normalization() == normalization

    def encode(self, raw: Sequence[bytes], texts: Sequence[bytes]) -> np.ndarray:
        """The tokens of `texts`, which are the `raw` documents normalised."""
        return self.tokenizer.encode_stream(raw if self._takes_raw else texts)

    def restores(self, tokens: np.ndarray, texts: Sequence[bytes]) -> bool:
        if self._pieces is None:
            return self.tokenizer.lossless
        documents = split_documents([tokens], self.tokenizer.bos_id)
        return all(
            self._pieces.text(ids) == text for ids, text in zip(documents, texts, strict=True)
        )


def batched(documents: Iterable[tuple[Text, int]]) -> Iterator[tuple[list[bytes], int]]:
    """(document, position) pairs as batches of UTF-8, each with its last document's position."""
    batch: list[bytes] = []
    size = position = 0
    for text, position in documents:
        batch.append(to_utf8(text))
        size += len(text)
        if size >= BATCH_CHARACTERS or len(batch) >= BATCH_DOCUMENTS:
            yield batch, position
            batch, size = [], 0
    if batch:
        yield batch, position


def encode_documents(
    tokenizer: Tokenizer, documents: Iterable[str], normalization: str = "none"
) -> Encoded:
    """Encode documents for scoring, exactly as `prepare` encodes validation text."""
    encoder = DocumentEncoder(tokenizer, normalization)
    runs, size, count, lossless = [], 0, 0, True
    for raw, _ in batched((text, 0) for text in documents):
        texts = encoder.normalize(raw)
        runs.append(encoder.encode(raw, texts))
        size += sum(map(len, texts))
        count += len(texts)
        lossless = lossless and encoder.restores(runs[-1], texts)
    if not size:
        raise BeseError("no documents with any text to score. Name a file that holds some text.")
    return Encoded(np.concatenate(runs), size, lossless, count)
