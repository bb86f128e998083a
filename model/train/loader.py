"""Training batches, and their split among ranks and micro-batches.

A batch is windows of `model.seq_len` tokens, or of `train.window_tokens`. A row is windows that
follow each other in the text. A step's batch depends on its number alone. Rows are cut between
ranks and micro-batches only where a segment opens, so neither changes the loss.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bese.data.shards import Shard
from model.config import Config
from model.nn.context import Context, Segments, segment_positions
from model.nn.ops import SegmentKernel
from model.train.schedule import WHOLE_CONTEXT, context_tokens
from model.world import World

HELD_PIECES = 8
NO_TARGET = -1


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
        """It may cross shards, and go round the ring any number of times."""
        pieces = []
        while length:
            start %= self.size
            index = int(np.searchsorted(self.ends, start, side="right"))
            offset = start - int(self.ends[index]) + len(self.parts[index])
            pieces.append(self.parts[index][offset : offset + length])
            start, length = start + len(pieces[-1]), length - len(pieces[-1])
        return np.concatenate(pieces, dtype=np.int64)


class ShardLoader:
    """Reads the ring in order, or with `train.shuffle` its rows in a new order each epoch."""

    def __init__(self, ring: TokenRing, config: Config, world: World) -> None:
        self.ring, self.config = ring, config.train
        self.length, self.row_windows = config.stepped.seq_len, config.row_windows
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


class MicroBatch(NamedTuple):
    inputs: Tensor  # (windows, seq_len)
    targets: Tensor  # the same, with NO_TARGET where it is padded
    context: Context
    masks: Tensor | None = None  # of dropout, which the trainer adds


class BatchShare:
    """One rank's windows of each batch, cut into micro-batches that fit its device."""

    def __init__(self, config: Config, world: World) -> None:
        self.model, self.world, self.row = config.stepped, world, config.row_windows
        self.segmented, window = config.segmented, config.stepped.seq_len
        # The ranks' shares differ by at most one window, and may be empty.
        whole = np.arange(config.train.batch_tokens // window)
        mine = np.array_split(whole, world.size)[world.rank]
        count = math.ceil(len(mine) / world.rows_per_pass(config.train.micro_batch_tokens, window))
        # A row is read from its start, which decides where its segments open.
        self.windows = np.arange(mine[0] - mine[0] % self.row, mine[-1] + 1) if count else mine
        parts = np.array_split(mine - self.windows[0], count) if count else []
        self.cuts = [(int(part[0]), int(part[-1]) + 1) for part in parts]  # within `windows`
        most = max((end - start for start, end in self.cuts), default=1)
        spare = any(start % self.row for start, _ in self.cuts)  # for a segment that moves over
        self.shape = (most + spare, window)  # the largest; with long rows, that of all

    def passes(
        self, batch: Tensor, kernel: SegmentKernel, context: int = WHOLE_CONTEXT
    ) -> list[MicroBatch]:
        """On the device. `batch` (windows, seq_len + 1) holds the tokens of `self.windows`.

        A shorter `context` opens more segments and changes no shape, so it needs no other graph.
        """
        batch, send, model = batch.cpu(), self.world.send, self.model
        opens = (batch[:, :-1] == model.bos_id) & model.documents_apart
        positions = segment_positions(opens, self.row, context_tokens(model.seq_len, context))
        passes = []
        for start, end in self.cuts:
            inputs, targets, places = self.cut(start, end, batch[:, :-1], batch[:, 1:], positions)
            segments = Segments(places, kernel, self.row > 1, send) if self.segmented else Context()
            passes.append(MicroBatch(send(inputs), send(targets), segments))
        return passes

    def cut(
        self, start: int, end: int, inputs: Tensor, targets: Tensor, positions: Tensor
    ) -> list[Tensor]:
        """Of windows `start` to `end`. A segment that a cut would split goes after the cut."""
        if self.row == 1:
            return [each[start:end].contiguous() for each in (inputs, targets, positions)]
        window = self.model.seq_len
        first, last = (
            cut * window - (int(positions[cut - 1, -1]) + 1 if cut % self.row else 0)
            for cut in (start, end)
        )
        spare = torch.arange(math.prod(self.shape) - (last - first))
        fillings = torch.zeros_like(spare), torch.full_like(spare, NO_TARGET), spare % window
        return [
            torch.cat([each.flatten()[first:last], filling]).view(self.shape)
            for each, filling in zip((inputs, targets, positions), fillings, strict=True)
        ]
