"""From nothing to the challenge's data, or to any dataset on the Hub, as shards."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import bese
from bese.data.building.builder import build_shards
from bese.data.hub.challenge import DecodedShards, RawDocuments, check_validation
from bese.data.hub.mirror import mirror_shards
from bese.data.hub.remote import Repository
from bese.data.hub.streamed import HubDataset
from bese.data.official import OFFICIAL_SHARD_TOKENS
from bese.data.reading.records import FieldNames
from bese.data.settings import Handling, Learn, Report, ShardSettings
from bese.errors import BeseError
from bese.tokenizers.contract import Tokenizer

CHALLENGE_REPOSITORY = "willdepueoai/parameter-golf"
DEFAULT_TRAIN_TOKENS = 80 * OFFICIAL_SHARD_TOKENS
DEFAULT_SETTINGS = ShardSettings("challenge", train_tokens=DEFAULT_TRAIN_TOKENS)
DEFAULT_HANDLING = Handling()


def prepare_fineweb(
    tokenizer: Tokenizer | Learn | None,
    out: Path,
    settings: ShardSettings = DEFAULT_SETTINGS,
    *,
    source: str = "docs",
    repo: str = CHALLENGE_REPOSITORY,
    revision: str | None = None,
    check_counts: bool = True,
    handling: Handling = DEFAULT_HANDLING,
) -> Report:
    """Make shards from the challenge's raw documents (`docs`) or its published `shards`.

    With no tokenizer, documents get bese288 and published shards are kept as they are.
    """
    if source not in ("docs", "shards"):
        raise BeseError(f"--source is {source!r}. Choose docs or shards.")
    if source == "shards" and settings.normalization != "challenge":
        raise BeseError(
            "the published shards hold normalised text. For raw text use --source docs."
        )
    repository = Repository(repo, revision)
    if source == "shards" and tokenizer is None:
        if (
            replace(settings, train_tokens=DEFAULT_TRAIN_TOKENS, leak_check=True)
            != DEFAULT_SETTINGS
        ):
            raise BeseError(
                "published shards are kept as they are, so they cannot be filtered, sorted or "
                "resized. Name a --tokenizer to encode them anew."
            )
        limit = settings.train_tokens or 1 << 62
        return mirror_shards(repository, Path(out), limit, check_counts, handling)

    def check(val: dict[str, Any], tokenizer_sha256: str) -> None:
        # Only the raw text is sure to give the published tokens again.
        model = tokenizer_sha256 if source == "docs" else ""
        check_validation(repo, val, settings.normalization == "challenge", model)

    corpus = (RawDocuments if source == "docs" else DecodedShards)(repository, check_counts)
    tokenizer = tokenizer or bese.load("bese288")
    return build_shards(
        corpus, tokenizer, Path(out), settings, handling, check if check_counts else None
    )


def prepare_dataset(
    tokenizer: Tokenizer | Learn | None,
    out: Path,
    settings: ShardSettings = DEFAULT_SETTINGS,
    *,
    name: str,
    subset: str | None = None,
    split: str = "train",
    revision: str | None = None,
    field: FieldNames = None,
    val_documents: int | None = None,
    handling: Handling = DEFAULT_HANDLING,
) -> Report:
    """Make shards from a dataset on the Hub, or from a folder that `datasets` can load."""
    corpus = HubDataset(name, subset, split, revision, field, val_documents)
    return build_shards(corpus, tokenizer or bese.load("bese288"), Path(out), settings, handling)
