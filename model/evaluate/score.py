"""Bits per byte of a token stream. Every token but the opening BOS is a target exactly once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bese.data.dataset import Dataset
from bese.errors import BeseError
from model.evaluate.predictor import Predictor
from model.evaluate.reader import Reader, Span, text_spans
from model.nn.kernels import compile_graph, compiler_problem
from model.world import World, enough_memory

# Multiply-adds in a pass over the text, above which compiling takes less time than it saves.
WORTH_COMPILING = {"cpu": 1e13, "cuda": 1e15}
DOCUMENTS_AT_ONCE = 64


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    bytes: int

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bpb(self) -> float:
        return self.nats / math.log(2) / self.bytes


class Batch(NamedTuple):
    """Part of a rank's work. `begin` sets up what scores each of the `pieces`, in their order."""

    begin: Callable[[], Callable[[Any], Tensor]]
    pieces: list[Any]
    sizes: list[int]  # the tokens that the network reads for each piece


@dataclass(frozen=True)
class Scorer:
    """Scores one text. `stream` holds its documents in order, each after a BOS."""

    stream: np.ndarray
    text_bytes: int
    world: World
    may_compile: bool = True
    show_progress: Callable[[float], None] = lambda share: None  # of this rank's part of a pass

    def __post_init__(self) -> None:
        if len(self.stream) < 2 or self.text_bytes == 0:
            raise BeseError("the validation text is empty. Give at least one byte to score.")

    @staticmethod
    def of(data: Dataset, world: World, may_compile: bool = True) -> "Scorer":
        stream = np.concatenate([shard.tokens() for shard in data.val])
        return Scorer(stream, data.val_bytes, world, may_compile)

    def plain(self, predictor: Predictor) -> Score:
        """Windows that do not overlap, with no tilt."""
        return self.scores(partial(self.total, self.plain_work(predictor)))[0]

    def final(self, predictor: Predictor) -> tuple[Score, Score]:
        """As the model's eval settings say: without and with the tilts. The second counts."""
        return self.scores(partial(self.total, self.final_work(predictor)))

    def plain_work(self, predictor: Predictor) -> list[Batch]:
        return self.windows(predictor, predictor.model.config.seq_len, tilt=False)

    def final_work(self, predictor: Predictor) -> list[Batch]:
        if predictor.model.scoring.by_document:
            return self.documents(predictor)
        return self.windows(predictor, predictor.model.scoring.stride, tilt=True)

    def total(self, work: list[Batch]) -> Tensor:
        totals = torch.zeros(3, dtype=torch.float64, device=self.world.device)
        done, whole = 0, sum(sum(batch.sizes) for batch in work)
        for batch in work:
            score = batch.begin()
            for piece, size in zip(batch.pieces, batch.sizes, strict=True):
                totals += score(piece)
                done += size
                self.show_progress(done / whole)
        return totals

    def documents(self, predictor: Predictor) -> list[Batch]:
        """Each document alone, with the BOS after it as its last target. Only long ones slide."""
        world, model = self.world, predictor.model
        starts = np.flatnonzero(self.stream[:-1] == model.config.bos_id)
        lengths = np.diff(starts, append=len(self.stream) - 1)

        def begin(chosen: np.ndarray) -> Callable[[Span], Tensor]:
            tokens = self.read(starts[chosen], lengths[chosen[0]], (starts + lengths)[chosen, None])
            reader = Reader(predictor, len(chosen))

            def score(span: Span) -> Tensor:
                unfinished = tokens[: (lengths[chosen] > span.done).sum()]
                targets = unfinished[:, span.done + 1 : span.end + 1]
                return self.tally(*reader.read(unfinished, span), targets)

            return score

        # Longest first, so that the rows of a batch end at about the same time.
        waiting, work = np.argsort(-lengths, kind="stable")[world.rank :: world.size], []
        while len(waiting):
            longest = int(lengths[waiting[0]])
            window = min(longest, model.config.seq_len)
            rows = min(world.rows_per_pass(model.scoring.batch_tokens, window), DOCUMENTS_AT_ONCE)
            chosen, waiting = np.split(waiting, [rows])
            spans = list(text_spans(model, longest))
            sizes = [int((lengths[chosen] > s.done).sum()) * (s.end - s.start) for s in spans]
            work.append(Batch(partial(begin, chosen), spans, sizes))
        return work

    def windows(self, predictor: Predictor, stride: int, tilt: bool) -> list[Batch]:
        """Window n starts at n * stride. It scores its last `stride` targets; the first, all."""
        world, model = self.world, predictor.model
        length, targets = model.config.seq_len, len(self.stream) - 1
        starts = np.arange(stride, targets - length + stride, stride)
        starts = np.array_split(starts, world.size)[world.rank]
        rows = min(world.rows_per_pass(model.scoring.batch_tokens, length), max(1, len(starts)))
        work = len(starts) * length * sum(weight.numel() for weight in model.weights.values())
        worth_it = self.may_compile and work > WORTH_COMPILING[world.device.type]
        forward = predictor.logits
        if worth_it and not compiler_problem(world.device):
            forward = compile_graph(forward)

        @torch.no_grad()
        def score(
            width: int, last: int, logits_of: Callable[..., Tensor], starts: np.ndarray
        ) -> Tensor:
            tokens = self.read(starts, width, targets)
            window = tokens[:, :-1].clamp(0)
            logits = logits_of(window, last, segments=predictor.network.segments(window))
            tilted = predictor.log_probs(logits, window) if tilt else logits.log_softmax(-1)
            return self.tally(logits, tilted, tokens[:, -last:])

        # Spare rows start past the end, so every pass has one shape and one compiled graph.
        passes = [*np.append(starts, np.full(-len(starts) % rows, targets + 1)).reshape(-1, rows)]
        first = min(length, targets)
        opening = Batch(
            lambda: partial(score, first, first, predictor.logits), [np.array([0])], [first]
        )
        rest = Batch(
            lambda: partial(score, length, stride, forward), passes, [rows * length] * len(passes)
        )
        return [opening] * (world.rank == 0) + [rest]

    def read(self, starts: np.ndarray, length: int, final: np.ndarray | int) -> Tensor:
        """(rows, length + 1) tokens, with -1 past each row's `final` place."""
        places = starts[:, None] + np.arange(length + 1)
        tokens = self.stream.take(places, mode="clip").astype(np.int64)
        return self.world.send(torch.from_numpy(np.where(places <= final, tokens, -1)))

    def scores(self, my_totals: Callable[[], Tensor]) -> tuple[Score, Score]:
        """If one rank runs out of memory, all fail, and none is left waiting for its sum."""
        totals = self.world.on_all(enough_memory("eval.batch_tokens")(my_totals))
        untilted, tilted, count = self.world.add_up(totals).tolist()
        if not math.isfinite(untilted + tilted):
            raise BeseError("the validation loss is not finite. Lower the learning rates.")
        assert count == len(self.stream) - 1
        return Score(untilted, int(count), self.text_bytes), Score(
            tilted, int(count), self.text_bytes
        )

    def tally(self, logits: Tensor, tilted: Tensor, targets: Tensor) -> Tensor:
        """Summed loss without and with the tilts, and the number of targets."""
        real, places = targets[..., None] >= 0, targets[..., None].clamp(0)
        losses = [-each.gather(2, places).double() for each in (logits.log_softmax(-1), tilted)]
        return torch.stack([*(loss.where(real, 0).sum() for loss in losses), real.sum().double()])
