"""Measuring tokenizers on a user's text."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bese.compare.peers import Peer
from bese.tokenizers.contract import Tokenizer
from bese.tokenizers.texts import to_utf8


@dataclass(frozen=True)
class Measurement:
    name: str
    kind: str
    lossless: bool
    vocab_size: int
    documents: int
    restored: int
    bytes: int
    tokens: int
    bytes_per_token: float | None
    megabytes_per_second: float
    embedding_bytes: int


def measure(
    name: str, tokenizer: Tokenizer | Peer, documents: Sequence[str], width: int
) -> Measurement:
    """The speed is that of one thread's first pass, from strings to ids.

    A peer promises nothing, so it counts as lossless if it restores all of these documents.
    """
    tokenizer.encode("")  # compiling and building tables are no part of the speed
    started = time.perf_counter()
    encoded: Sequence[Any] = (
        list(map(tokenizer.encode, documents))
        if isinstance(tokenizer, Peer)
        else tokenizer.encode_batch(documents)
    )
    seconds = time.perf_counter() - started
    size = restored = 0
    for document, ids in zip(documents, encoded, strict=True):
        data = to_utf8(document)
        size += len(data)
        restored += tokenizer.decode_bytes(ids) == data
    tokens = sum(map(len, encoded))
    return Measurement(
        name=name,
        kind=tokenizer.kind,
        lossless=restored == len(documents) if isinstance(tokenizer, Peer) else tokenizer.lossless,
        vocab_size=tokenizer.vocab_size,
        documents=len(documents),
        restored=restored,
        bytes=size,
        tokens=tokens,
        bytes_per_token=size / tokens if tokens else None,
        megabytes_per_second=size / 1e6 / max(seconds, 1e-9),
        # As the model file stores it before compression: INT8, and a byte of scale a row.
        embedding_bytes=tokenizer.vocab_size * (width + 1),
    )
