"""Range coding of tokens with a model's predictions, in a way that other machines can undo.

Coder and decoder must use the very same probabilities, and floating-point sums differ between
machines, thread counts and library versions. So the model runs in fp64, and each probability is
rounded to a grid far coarser than those differences. Where a value falls so near the edge of its
grid cell that a difference could tip it, the coder moves the grid for that token and notes it.

Tokens are cut into lanes that start from BOS and are decoded side by side.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache

import numpy as np
import torch
from constriction import stream

from bese.errors import BeseError
from model.evaluate.ordered import keeps_apart, predictions
from model.evaluate.predictor import Predictor
from model.evaluate.stepwise import Continuation
from model.export.modelfile import TrainedModel
from model.nn.kernels import Kernels

LEVELS_PER_BIT = 32
DEEPEST_BITS = 32
EDGE = 2.0**-24  # of a level; fp64 evaluations of one model differ by far less
NUDGES = 256

Advance = Callable[[int, int], None]  # called with tokens just done, and tokens in all


@cache
def level_weights() -> np.ndarray:
    """2^(-level / 32) as whole numbers. Decimal arithmetic gives the same ones everywhere."""
    levels = range(LEVELS_PER_BIT * DEEPEST_BITS + 1)
    return np.array([float(int(2 ** (36 - Decimal(level) / LEVELS_PER_BIT))) for level in levels])


def levels_of(log_probs: torch.Tensor) -> np.ndarray:
    levels = log_probs.cpu().numpy() * (-LEVELS_PER_BIT / math.log(2))
    if not np.isfinite(levels).all():
        raise BeseError("the model's predictions are not finite. Use another model file.")
    # Clipped values sit inside a cell, so the many hopeless tokens never touch an edge.
    return levels.clip(0.3, LEVELS_PER_BIT * DEEPEST_BITS - 0.7)


def near_edge(levels: np.ndarray) -> np.ndarray:
    return (np.abs(levels - levels.round()) < EDGE).any(-1)


def coding_weights(levels: np.ndarray, nudges: np.ndarray) -> np.ndarray:
    return level_weights()[(levels + nudges[:, None] / NUDGES).astype(np.int64)]


@dataclass
class Lanes:
    """How `count` tokens are laid out: lanes of `length`, `rows` of them at a time."""

    count: int
    length: int
    rows: int
    nudges: dict[int, int] = field(default_factory=dict)  # by the token's place

    @staticmethod
    def plan(count: int, model: TrainedModel, documents: bool = False) -> "Lanes":
        window, vocab = model.config.seq_len, model.config.vocab_size
        # A lane starts with no context, which costs bits. At this length they are few.
        lanes = max(1, round(count / max(4096, 8 * window)))
        # What these learn, a cut would lose. Only a single lane can begin anew at a BOS.
        scoring = model.scoring
        if (
            scoring.memory
            or scoring.ttt_rank
            or scoring.fitted
            or (documents and keeps_apart(model))
        ):
            lanes = 1
        rows = min(64, 2**14 // window, 2**26 // (window * vocab))
        return Lanes(count, max(1, math.ceil(count / lanes)), max(1, rows))

    def groups(self) -> Iterator[np.ndarray]:
        """(rows, length): the place of each token. Places from `count` on are padding."""
        for start in range(0, self.count, self.rows * self.length):
            rows = min(self.rows, math.ceil((self.count - start) / self.length))
            yield start + np.arange(rows * self.length).reshape(rows, self.length)


class TokenCoder:
    def __init__(self, model: TrainedModel, device: torch.device) -> None:
        self.predictor = Predictor(model, device, Kernels(torch.float64))
        self.bos_id = model.config.bos_id
        self.family = stream.model.Categorical(perfect=False)

    def start_rows(self, places: np.ndarray) -> torch.Tensor:
        shape = (len(places), places.shape[1] + 1)
        return torch.full(shape, self.bos_id, device=self.predictor.device)

    def encode(self, ids: np.ndarray, lanes: Lanes, advance: Advance) -> bytes:
        """Predicts a window at a time, as scoring does. Adds what it nudged to `lanes`."""
        encoder = stream.queue.RangeEncoder()
        for places in lanes.groups():
            tokens, done = self.start_rows(places), 0
            tokens[:, 1:] = torch.from_numpy(ids.take(places, mode="clip").astype(np.int64))
            for log_probs in predictions(self.predictor, tokens, lanes.length):
                start, done = done, done + log_probs.shape[1]
                order = places[:, start:done].T.flatten()  # by step, then by lane, as decoded
                levels = levels_of(log_probs.transpose(0, 1).flatten(0, 1))[order < lanes.count]
                order = order[order < lanes.count]
                nudges = np.zeros(len(order))
                for row in np.flatnonzero(near_edge(levels)):
                    safe = (n for n in range(NUDGES) if not near_edge(levels[row] + n / NUDGES))
                    nudges[row] = lanes.nudges[int(order[row])] = next(safe)
                weights = coding_weights(levels, nudges)
                encoder.encode(ids[order].astype(np.int32), self.family, weights)
                advance(len(order), lanes.count)
        return encoder.get_compressed().astype("<u4").tobytes()

    def decode(self, payload: bytes, lanes: Lanes, advance: Advance) -> np.ndarray:
        """Each prediction is made from the tokens decoded so far, and from nothing else."""
        decoder = stream.queue.RangeDecoder(np.frombuffer(payload, "<u4").astype(np.uint32))
        ids = np.zeros(lanes.count, np.int64)
        for places in lanes.groups():
            tokens, continuation = (
                self.start_rows(places),
                Continuation(self.predictor, len(places)),
            )
            for step in range(lanes.length):
                order = places[:, step][places[:, step] < lanes.count]
                levels = levels_of(continuation.log_probs(tokens[:, : step + 1]))[: len(order)]
                nudges = np.array([lanes.nudges.get(place, 0) for place in order.tolist()])
                ids[order] = decoder.decode(self.family, coding_weights(levels, nudges))
                tokens[: len(order), step + 1] = torch.from_numpy(ids[order])
                advance(len(order), lanes.count)
        return ids
