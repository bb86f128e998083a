"""Training batches. A step's batch depends on its number alone, whatever the ranks are."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import count

import numpy as np
import torch
from torch import Tensor

from bese.data.shards import Shard
from model.config import Config
from model.train.passes import BatchShare
from model.world import World

HELD_PIECES = 8


class TokenRing:
    """The shards as one stream whose end joins its start."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.join([shard.tokens() for shard in shards])

    def join(self, parts: list[np.ndarray]) -> None:
        self.parts, self.ends = parts, np.cumsum([len(part) for part in parts])
        self.size = sum(map(len, parts))

    def split_off(self, tokens: int) -> "TokenRing":
        """Moves about so many to a new ring, in pieces from all over the text."""
        held, length = TokenRing([]), min(tokens, self.size // 2) // HELD_PIECES
        if length:
            starts = (2 * np.arange(HELD_PIECES) + 1) * self.size // (2 * HELD_PIECES)
            cuts = np.stack([starts, starts + length], 1).flatten()
            pieces: tuple[list[np.ndarray], ...] = [], []  # kept, held
            for part, end in zip(self.parts, self.ends, strict=True):
                within = (cuts - (end - len(part))).clip(0)
                for number, piece in enumerate(np.split(part, within)):
                    pieces[number % 2].extend([piece] * bool(len(piece)))
            self.join(pieces[0])
            held.join(pieces[1])
        return held

    def read(self, start: int, length: int) -> np.ndarray:
        pieces = []
        while length:
            start %= self.size
            index = int(np.searchsorted(self.ends, start, side="right"))
            offset = start - int(self.ends[index]) + len(self.parts[index])
            pieces.append(self.parts[index][offset : offset + length])
            start, length = start + len(pieces[-1]), length - len(pieces[-1])
        return np.concatenate(pieces, dtype=np.int64)


class ShardLoader:
    def __init__(self, ring: TokenRing, config: Config, world: World) -> None:
        self.ring, self.config = ring, config.train
        self.length, self.row_windows = config.model.seq_len, config.row_windows
        self.batch_windows = config.train.batch_tokens // self.length
        self.my_windows = BatchShare(config, world).windows
        self.row_tokens = self.row_windows * self.length
        self.epoch_rows = max(1, ring.size // self.row_tokens)
        # A cache, not attributes, since the prefetching thread is not the only reader.
        self.starts_in = lru_cache(2)(self.shuffled_starts)

    def shuffled_starts(self, epoch: int) -> np.ndarray:
        """A fresh offset as well as a fresh order, so that no epoch repeats a window."""
        random = np.random.default_rng([self.config.seed, epoch])
        offset = random.integers(self.ring.size)
        return offset + random.permutation(self.epoch_rows) * self.row_tokens

    def start_of(self, window: int) -> int:
        if not self.config.shuffle:
            return window * self.length
        row, within = divmod(window, self.row_windows)
        epoch, place = divmod(row, self.epoch_rows)
        return int(self.starts_in(epoch)[place]) + within * self.length

    def windows(self, numbers: Sequence[int]) -> Tensor:
        """(windows, seq_len + 1): the inputs and one more token."""
        tokens = np.empty((len(numbers), self.length + 1), np.int64)
        for target, window in zip(tokens, numbers, strict=True):
            target[:] = self.ring.read(self.start_of(window), self.length + 1)
        return torch.from_numpy(tokens)

    def batch(self, step: int) -> Tensor:
        return self.windows((step * self.batch_windows + self.my_windows).tolist())

    def batches(self, first_step: int) -> Iterator[Tensor]:
        """A thread reads each batch while the step before it runs."""
        with ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(self.batch, first_step)
            for step in count(first_step + 1):
                ready, upcoming = upcoming.result(), reader.submit(self.batch, step)
                yield ready
