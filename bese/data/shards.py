"""The challenge's shard: 256 little-endian int32 (magic, version, count), then uint16 tokens."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bese.errors import BeseError
from bese.text_files import refuse_lfs_pointer

SHARD_MAGIC = 20240520
SHARD_HEADER_BYTES = 1024
SHARD_REMEDY = "Prepare or download the data again."


def shard_header(count: int) -> bytes:
    return np.array([SHARD_MAGIC, 1, count] + [0] * 253, "<i4").tobytes()


def shard_name(split: str, index: int) -> str:
    return f"fineweb_{split}_{index:06d}.bin"


def find_shards(folder: Path, split: str) -> list[Path]:
    # The digits keep out fineweb_val_bytes_*.bin, which holds no tokens.
    return sorted(folder.glob(f"fineweb_{split}_[0-9]*.bin"))


def shard_count(path: Path) -> int:
    """The tokens in a shard, once its header and its size agree."""
    with path.open("rb") as file:
        header = file.read(SHARD_HEADER_BYTES)
    refuse_lfs_pointer(header, path)
    if header[:8] != shard_header(0)[:8]:
        raise BeseError(f"{path} has no version 1 shard header. {SHARD_REMEDY}")
    count, size = int.from_bytes(header[8:12], "little"), path.stat().st_size
    if not count or size != SHARD_HEADER_BYTES + 2 * count:
        raise BeseError(
            f"{path} is cut or altered: {size:,} bytes for {count:,} tokens. {SHARD_REMEDY}"
        )
    return count


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Shard:
    path: Path
    count: int
    vocab_size: int
    bos_id: int
    sha256: str | None = None
    needs_bos: bool = True  # not so if the shard may lie inside one document

    def tokens(self) -> np.ndarray:
        return np.memmap(self.path, "<u2", "r", SHARD_HEADER_BYTES, (self.count,))

    def verify(self) -> None:
        """Read the whole shard, and raise BeseError unless it is sound."""
        if shard_count(self.path) != self.count or (
            self.sha256 and file_sha256(self.path) != self.sha256
        ):
            fault = "was altered: its checksum is not the manifest's"
        elif (largest := self.tokens().max()) >= self.vocab_size:
            fault = f"holds id {largest}, but the tokenizer has {self.vocab_size} tokens"
        elif self.needs_bos and self.bos_id not in self.tokens():
            fault = f"has no BOS (id {self.bos_id}) to start its documents"
        else:
            return
        raise BeseError(f"{self.path} {fault}. {SHARD_REMEDY}")
