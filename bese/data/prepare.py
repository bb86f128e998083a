"""From a user's own files to shards."""

from collections.abc import Sequence
from pathlib import Path

from bese.data.building.builder import build_shards
from bese.data.building.corpus import FileCorpus
from bese.data.building.workspace import REQUEST_NAME, output_files
from bese.data.official import OFFICIAL_SHARD_TOKENS
from bese.data.reading.inputs import expand_inputs
from bese.data.reading.records import FieldNames
from bese.data.settings import Handling, Report, ShardSettings
from bese.tokenizers.contract import Tokenizer


def prepare(
    tokenizer: Tokenizer,
    train: Sequence[str | Path],
    val: Sequence[str | Path],
    out: Path,
    *,
    normalization: str = "none",
    field: FieldNames = None,
    val_share: float = 0.01,
    leak_check: bool = True,
    quality_filter: bool = False,
    easy_to_hard: bool = False,
    train_tokens: int | None = None,
    shard_tokens: int = OFFICIAL_SHARD_TOKENS,
    tokenizer_file_sha256: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Report:
    """Write shards and their manifest to `out`. With no `val`, hold out `val_share` of the bytes.

    The same call again resumes a run that was cut off, and leaves a finished one as it is. Other
    data in `out` is replaced only with `overwrite`, and only once the new data is complete.
    """
    out = Path(out)
    settings = ShardSettings(
        normalization,
        leak_check,
        quality_filter,
        easy_to_hard,
        train_tokens,
        shard_tokens,
        tokenizer_file_sha256,
    )
    # `out` may lie inside a folder of inputs.
    ours = {path.resolve() for path in output_files(out) if (out / REQUEST_NAME).exists()}
    corpus = FileCorpus(expand_inputs(train, ours), expand_inputs(val, ours), field, val_share)
    return build_shards(corpus, tokenizer, out, settings, Handling(workers, overwrite, progress))
