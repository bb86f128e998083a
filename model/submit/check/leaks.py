"""Looking for validation documents in the training shards."""

from collections.abc import Iterator, Sequence
from itertools import islice

import bese
from bese.data.building.screen import LeakIndex
from bese.data.dataset import Dataset
from bese.data.shards import Shard
from bese.tokenizers.pieces import split_documents
from model.submit.check.findings import Finding, unchecked
from model.submit.check.logs import TrainLog
from model.train.startup import verify_shards
from model.world import World

NO_LEAK_CHECK = "its shards were made with no leak check"


def count_leaks(data: Dataset, world: World) -> int:
    """By the text, as `prepare` does: other tokens, case or white space hide nothing."""
    tokenizer, index = bese.loads(data.tokenizer), LeakIndex()

    def texts(shards: Sequence[Shard], first: int, step: int) -> Iterator[bytes]:
        documents = split_documents((shard.tokens() for shard in shards), data.bos_id)
        for ids in islice(documents, first, None, step):
            if (text := tokenizer.decode(ids)).strip():
                yield text.encode()

    def count() -> int:
        verify_shards(data, world)
        for text in texts(data.val, 0, 1):
            index.add(text)
        return sum(text in index for text in texts(data.train, world.rank, world.size))

    return sum(world.gather(world.on_all(count)))


def skipped_leak_check(log: TrainLog | None) -> bool:
    return log is not None and log.word("leak_check") == "False"


def no_leak(data: Dataset | None, log: TrainLog | None, world: World) -> Finding:
    """All ranks must take part."""
    warning = f". By the log, {NO_LEAK_CHECK}" * skipped_leak_check(log)
    if not (data and data.train):
        return unchecked(f"give --data the training shards too{warning}")
    read = log.word("data_fingerprint") if log else None
    other = "these are not the shards that the runs read" * (read not in (None, data.fingerprint))
    if leaks := count_leaks(data, world):
        found = f"the training shards hold {leaks:,} document(s) of the validation text"
        return Finding("FAIL", found + f", though {other}" * bool(other))
    sound = f"{len(data.train)} training shard(s) hold no validation document"
    if other:
        return unchecked(f"{sound}, but {other}{warning}")
    return Finding("PASS", sound + "; no log shows that the runs read these" * (not read))
