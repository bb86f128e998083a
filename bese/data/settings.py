"""What a run is asked for, and what it reports."""

from dataclasses import dataclass
from typing import Any

from bese.data.normalize import normalizer
from bese.data.official import OFFICIAL_SHARD_TOKENS
from bese.errors import BeseError
from bese.parallel import worker_count


@dataclass(frozen=True)
class ShardSettings:
    """All that decides the content of the folder, beside the text and the tokenizer."""

    normalization: str = "none"
    leak_check: bool = True
    quality_filter: bool = False
    easy_to_hard: bool = False
    train_tokens: int | None = None
    shard_tokens: int = OFFICIAL_SHARD_TOKENS
    # Of the file that the tokenizer came from, so that training knows that file in any format.
    tokenizer_file_sha256: str | None = None

    def __post_init__(self) -> None:
        normalizer(self.normalization)
        if self.train_tokens is not None and self.train_tokens < 1:
            raise BeseError(f"--train-tokens is {self.train_tokens}. Give 1 or more.")
        if not 0 < self.shard_tokens < 2**31:
            raise BeseError(f"--shard-tokens is {self.shard_tokens}. Give 1 to {2**31 - 1:,}.")


@dataclass(frozen=True)
class Handling:
    """How a run is carried out. None of it changes the folder's content."""

    workers: int | None = None
    overwrite: bool = False
    progress: bool = False

    def __post_init__(self) -> None:
        worker_count(self.workers)


@dataclass(frozen=True)
class Learn:
    """A tokenizer that is to be learned from the first training documents."""

    kind: str
    vocab_size: int = 288
    documents: int = 50_000

    def __post_init__(self) -> None:
        if self.documents < 1:
            raise BeseError(f"--learn-documents is {self.documents}. Give 1 or more.")


@dataclass(frozen=True)
class SplitReport:
    documents: int
    bytes: int
    tokens: int
    shards: int


@dataclass(frozen=True)
class Report:
    train: SplitReport
    val: SplitReport
    leaked: int | None  # training documents left out by the leak check; None if it was off
    low_quality: int | None  # and by the quality filter
    normalization: str
    lossless: bool
    outcome: str  # "made", "resumed", or "unchanged" if the folder was already complete
    passages: int | None = None  # of validation text, cut out of other training documents
    passage_bytes: int | None = None

    @classmethod
    def of(cls, manifest: dict[str, Any], outcome: str) -> "Report":
        train, val = (
            SplitReport(part["documents"], part["bytes"], part["tokens"], len(part["shards"]))
            for part in (manifest["train"], manifest["val"])
        )
        return cls(
            train,
            val,
            manifest["train"]["leaked"],
            manifest["train"]["low_quality"],
            manifest["normalization"],
            manifest["val"]["lossless"],
            outcome,
            manifest["train"].get("passages"),
            manifest["train"].get("passage_bytes"),
        )
