"""Looking for validation documents in the training shards."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

import bese
from bese.data.building.screen import LeakIndex
from bese.data.dataset import Dataset
from bese.data.shards import Shard
from bese.tokenizers.pieces import split_documents
from model.submit.check.findings import Finding, unchecked
from model.submit.check.logs import TrainLog
from model.train.folder import logged_values
from model.train.startup import verify_shards
from model.world import World

NO_LEAK_CHECK = "its shards were made with no leak check"
PASSAGE = 64  # tokens
PASSAGES_AT_ONCE = 2**17


def documents_of(shards: Sequence[Shard], data: Dataset) -> Iterator[np.ndarray]:
    return split_documents((shard.tokens() for shard in shards), data.bos_id)


def count_leaks(data: Dataset, world: World) -> int:
    """By the text, as `prepare` does: other tokens, case or white space hide nothing."""
    tokenizer, index = bese.loads(data.tokenizer), LeakIndex()

    def texts(shards: Sequence[Shard], first: int, step: int) -> Iterator[bytes]:
        for ids in islice(documents_of(shards, data), first, None, step):
            if (text := tokenizer.decode(ids)).strip():
                yield text.encode()

    def count() -> int:
        verify_shards(data, world)
        for text in texts(data.val, 0, 1):
            index.add(text)
        return sum(text in index for text in texts(data.train, world.rank, world.size))

    return sum(world.gather(world.on_all(count)))


def passage_hashes(tokens: np.ndarray) -> np.ndarray:
    """Of each run of `PASSAGE` tokens."""
    hashes = np.array(tokens, np.uint64)
    for half in (2**level for level in range(PASSAGE.bit_length() - 1)):
        hashes = hashes[:-half] * np.uint64(pow(0x9E3779B97F4A7C15, half, 2**64)) + hashes[half:]
    return hashes * np.uint64(0x9E3779B97F4A7C15)


def quoted_share(data: Dataset, world: World) -> float:
    """Of the validation documents' middles, those that stand anywhere in training."""
    long = (ids for ids in documents_of(data.val, data) if len(ids) >= 2 * PASSAGE)
    middles = [passage_hashes(ids[len(ids) // 2 :][:PASSAGE]) for ids in long]
    if not middles:
        return 0.0
    wanted, found = np.unique(middles), set()
    likely = np.zeros(2**24, bool)  # by the top bits, which spares nearly every search
    likely[wanted >> np.uint64(40)] = True
    for shard in data.train[world.rank :: world.size]:
        for start in range(0, shard.count - PASSAGE + 1, PASSAGES_AT_ONCE):
            hashes = passage_hashes(shard.tokens()[start:][: PASSAGES_AT_ONCE + PASSAGE - 1])
            found.update(np.intersect1d(hashes[likely[hashes >> np.uint64(40)]], wanted).tolist())
    return len(set().union(*world.gather(found))) / len(wanted)


def skipped_leak_check(log: TrainLog) -> bool:
    return log.word("leak_check") == "False"


def no_leak(data: Dataset | None, logs: list[TrainLog], world: World) -> Finding:
    """All ranks must take part."""
    warning = f". By the log, {NO_LEAK_CHECK}" * any(map(skipped_leak_check, logs))
    if not (data and data.train):
        return unchecked(f"give --data the training shards too{warning}")
    read = {digest for log in logs for digest in logged_values(log.text, "shards_sha256")}
    other = "these are not the shards that the runs read" * bool(
        read - {world.on_first(data.sha256)}
    )
    though = f", though {other}" * bool(other)
    if leaks := count_leaks(data, world):
        found = f"the training shards hold {leaks:,} document(s) of the validation text"
        return Finding("FAIL", found + though)
    share = quoted_share(data, world)
    quoted = f"a passage of {share:.1%} of the validation documents"
    if share > 0.5:  # web pages do quote each other
        return Finding("FAIL", f"the training shards hold {quoted}{though}")
    sound = f"{len(data.train)} training shard(s) hold no validation document"
    sound += f", and {quoted}" * bool(share)
    if other:
        return unchecked(f"{sound}, but {other}{warning}")
    return Finding("PASS", sound + "; no log shows that the runs read these" * (not read))
