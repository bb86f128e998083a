"""Writing one split's documents as shards, in a way that a later run can take up."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bese.data.shards import SHARD_HEADER_BYTES, file_sha256, shard_header, shard_name

Entry = dict[str, Any]  # a shard in the manifest: name, tokens, documents, bytes, sha256


class ShardWriter:
    """`entries` describes all that is written so far, and is all that `resume` needs.

    A document and its bytes count toward the shard that holds its BOS. Until `close`, the last
    shard's header claims a full shard, so that the checksum can be kept as the tokens arrive.
    """

    def __init__(self, folder: Path, split: str, shard_tokens: int) -> None:
        self._folder, self._split, self._shard_tokens = folder, split, shard_tokens
        self._digest = hashlib.sha256()
        self.entries: list[Entry] = []

    def total(self, key: str) -> int:
        return sum(entry[key] for entry in self.entries)

    def resume(self, entries: Sequence[Entry]) -> bool:
        """Go on from `entries`, if the files still hold what they describe."""
        for entry in entries:
            path = self._folder / entry["name"]
            if not path.exists():
                return False
            with path.open("r+b") as file:
                file.write(shard_header(self._shard_tokens))
                file.truncate(SHARD_HEADER_BYTES + 2 * entry["tokens"])
                file.seek(0)
                self._digest = hashlib.file_digest(file, "sha256")
            if self._digest.hexdigest() != entry["sha256"]:
                return False
        self.entries = list(entries)
        return True

    def write(self, tokens: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> None:
        """Append documents. `starts` holds the place of each BOS, `sizes` each one's bytes."""
        tokens = np.ascontiguousarray(tokens, "<u2")
        done = 0
        while done < len(tokens):
            if not self.entries or self.entries[-1]["tokens"] == self._shard_tokens:
                self._begin()
            entry = self.entries[-1]
            part = tokens[done : done + self._shard_tokens - entry["tokens"]]
            with (self._folder / entry["name"]).open("ab") as file:
                file.write(part.data)
                if entry["tokens"] + len(part) == self._shard_tokens and hasattr(
                    os, "posix_fadvise"
                ):
                    # Linux starts to write the full shard now, which shortens the final sync.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._digest.update(part.data)
            first, last = np.searchsorted(starts, [done, done + len(part)])
            entry["tokens"] += len(part)
            entry["documents"] += int(last - first)
            entry["bytes"] += int(sizes[first:last].sum())
            entry["sha256"] = self._digest.hexdigest()
            done += len(part)

    def _begin(self) -> None:
        name = shard_name(self._split, len(self.entries))
        header = shard_header(self._shard_tokens)
        (self._folder / name).write_bytes(header)
        self._digest = hashlib.sha256(header)
        self.entries.append({"name": name, "tokens": 0, "documents": 0, "bytes": 0})

    def close(self) -> dict[str, Any]:
        """Finish the last shard, and return the split's part of the manifest."""
        if self.entries and (entry := self.entries[-1])["tokens"] < self._shard_tokens:
            path = self._folder / entry["name"]
            with path.open("r+b") as file:
                file.write(shard_header(entry["tokens"]))
            entry["sha256"] = file_sha256(path)
        totals = {key: self.total(key) for key in ("documents", "bytes", "tokens")}
        return {**totals, "shards": self.entries}
