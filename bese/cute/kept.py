"""The kept texts: as the sample that is learned from, and as gzip shards for who asks."""

import gzip
import hashlib
import heapq
from collections.abc import Iterable, Iterator
from pathlib import Path

import orjson

from bese.cute.sources import Source
from bese.parallel import map_in_order

SHARDS = "shard-*.jsonl.gz"
MEMBER_BYTES = 4_000_000  # of records; the members of a gzip file can be compressed side by side
MEMBERS = 16  # in a shard


def write_shards(sources: Iterable[Source], folder: Path, workers: int) -> None:
    """The files hold no time and no name, so the same texts give the same bytes."""
    members = map_in_order(lambda part: gzip.compress(part, 6, mtime=0), _members(sources), workers)
    for number, member in enumerate(members):
        with (folder / SHARDS.replace("*", f"{number // MEMBERS:05}")).open("ab") as file:
            file.write(member)


def _members(sources: Iterable[Source]) -> Iterator[bytes]:
    member = bytearray()
    for source in sources:
        record = {"path": source.name, "sha256": source.digest.hex(), "text": source.data.decode()}
        member += orjson.dumps(record) + b"\n"
        if len(member) >= MEMBER_BYTES:
            yield bytes(member)
            member.clear()
    if member:
        yield bytes(member)


class Sample:
    """The texts that come first in an order drawn from the seed, as many as fit.

    The order depends on the contents alone, so names and the order of arrival do not matter.
    """

    def __init__(self, most_bytes: int, seed: int) -> None:
        self._room, self._key = most_bytes, seed.to_bytes(8)
        self._kept: list[tuple[int, bytes]] = []  # a heap; the highest lots are kept
        self._cutoff = -1

    def offer(self, source: Source) -> None:
        lot = int.from_bytes(hashlib.sha256(self._key + source.digest).digest())
        if lot > self._cutoff:
            heapq.heappush(self._kept, (lot, source.data))
            self._room -= len(source.data)
        while self._room < 0 and len(self._kept) > 1:
            self._cutoff, data = heapq.heappop(self._kept)
            self._room += len(data)

    def texts(self) -> list[bytes]:
        return [data for _, data in sorted(self._kept)]
