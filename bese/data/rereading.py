"""Reading shards back with their own tokenizer, which the packed script does not have."""

from collections.abc import Sequence
from typing import Any

import bese
from bese.data.shards import SHARD_REMEDY, Shard
from bese.data.survey import check_origin
from bese.data.tally import TextTally
from bese.errors import BeseError
from bese.tokenizers.pieces import split_documents


def check_origins(blob: bytes, shards: Sequence[Shard]) -> None:
    tokenizer = bese.loads(blob)
    for shard in shards:
        check_origin(shard, lambda ids: tokenizer.encode(tokenizer.decode_bytes(ids)).tolist())


def read_back(blob: bytes, val: Sequence[Shard], stated: dict[str, Any]) -> bool:
    """Whether the tokens spell the official text. They must spell one with the `stated` facts."""
    tokenizer, tally = bese.loads(blob), TextTally()
    for ids in split_documents((shard.tokens() for shard in val), tokenizer.bos_id):
        tally.add(tokenizer.decode_bytes(ids))
    facts = tally.facts()
    official = facts.pop("official", False)
    if facts != stated:
        raise BeseError(
            f"the validation shards in {val[0].path.parent} do not hold the text that the manifest "
            f"describes: they have {tally.size:,} bytes in {tally.documents:,} documents. "
            f"{SHARD_REMEDY}"
        )
    return official
