"""SentencePiece models, through that library."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import sentencepiece

from bese.errors import BeseError
from bese.tokenizers.contract import MAX_VOCAB_SIZE, Tokenizer
from bese.tokenizers.envelope import Unsupported
from bese.tokenizers.pieces import PieceDecoder, split_documents
from bese.tokenizers.rules import NORMALIZER_SPEC, TRAINER_SPEC, fields, with_challenge_rules

CHALLENGE_SETTINGS: dict[str, Any] = {
    "model_type": "bpe",
    "character_coverage": 0.999,
    "byte_fallback": True,
    "split_digits": True,
    "normalization_rule_name": "nmt_nfkc",
    "add_dummy_prefix": False,
    "pad_id": 0,
    "bos_id": 1,
    "eos_id": 2,
    "unk_id": 3,
    "hard_vocab_limit": False,
}
LONGEST_SENTENCE = 4000  # bytes; the trainer skips longer ones without a word


class SentencePieceTokenizer(Tokenizer):
    """Lossy, as models normalise text. `token_bytes` counts the bytes of each piece."""

    def __init__(self, model: bytes) -> None:
        try:
            self._decoder = PieceDecoder(model, "the tokenizer")
        except BeseError:
            raise BeseError("SentencePiece cannot read it") from None
        # A file that is cut between two fields still parses, and would get default settings.
        if not {TRAINER_SPEC, NORMALIZER_SPEC} <= dict(fields(model)).keys():
            raise BeseError("it ends before its settings")
        self._processor = processor = self._decoder.model
        _check_usable(processor)
        pieces = enumerate(self._decoder.pieces)
        counts = [0 if processor.is_unused(token) else len(piece) for token, piece in pieces]
        super().__init__("sentencepiece", False, processor.bos_id(), counts)

    def to_bytes(self) -> bytes:
        return self._decoder.blob

    def _encode(self, documents: list[bytes]) -> np.ndarray:
        texts = [document.decode(errors="replace") for document in documents]
        rows = [self._processor.encode(text, add_bos=True) for text in texts]
        ids = np.fromiter(chain.from_iterable(rows), np.uint16)
        if (ids == self._processor.unk_id()).any():
            raise BeseError(
                "the text has a character that this SentencePiece model does not know, so its "
                "bytes cannot be counted. Use a model that was learned with byte_fallback."
            )
        return ids

    def _decode(self, ids: np.ndarray) -> bytes:
        # The library's decoder keeps a dummy suffix, and a space mark that is spelt in bytes.
        return b"".join(
            self._decoder.text(document[self.token_bytes[document] > 0])
            for document in split_documents([ids], self.bos_id)
        )


def _check_usable(processor: sentencepiece.SentencePieceProcessor) -> None:
    fix = "Learn one with `bese learn --kind sentencepiece`."
    if processor.vocab_size() > MAX_VOCAB_SIZE:
        raise Unsupported(f"it has more than {MAX_VOCAB_SIZE:,} pieces. {fix}")
    if processor.bos_id() < 0:
        raise Unsupported(f"it has no BOS piece to open documents with. {fix}")


def learn_sentencepiece(documents: Iterable[bytes], vocab_size: int) -> SentencePieceTokenizer:
    sentences = list(chain.from_iterable(map(_sentences, documents)))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            vocab_size=vocab_size,
            minloglevel=3,
            **CHALLENGE_SETTINGS,
        )
    except (RuntimeError, ValueError) as error:
        too_small = "required_chars" in str(error) and "smaller" in str(error)
        raise BeseError(
            f"vocab_size {vocab_size} cannot hold the 260 special and byte pieces and this text's "
            "characters. Raise it."
            if too_small
            else "SentencePiece found no text to learn from. Give documents with words in them."
        ) from None
    return SentencePieceTokenizer(with_challenge_rules(model.getvalue()))


def _sentences(document: bytes) -> Iterator[str]:
    """Parts short enough for the trainer, cut before a space where there is one."""
    start = 0
    while start < len(document):
        end = start + LONGEST_SENTENCE
        if end < len(document) and (space := document.rfind(b" ", start + 1, end)) > 0:
            end = space
        yield document[start:end].decode(errors="ignore")
        start = end
