"""Reading rows of single documents from start to end: predict a span, then learn from it."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from model.evaluate.adapters import Adapters
from model.evaluate.predictor import Predictor
from model.export.modelfile import TrainedModel
from model.nn.cache import KeyValueCache


class Span(NamedTuple):
    """Positions `done` to `end` are predicted by a window that begins at `start`."""

    start: int
    done: int
    end: int


def text_spans(model: TrainedModel, positions: int) -> Iterator[Span]:
    """A text's length only cuts these short, so a decoder need not know what is to come."""
    scoring, done = model.scoring, 0
    for start in count(0, scoring.stride):
        limit = min(positions, start + model.config.seq_len)
        while done < limit:
            end = min(limit, done + scoring.ttt_chunk) if scoring.ttt_rank else limit
            yield Span(start, done, end)
            done = end
        if done == positions:
            return


class Reader:
    def __init__(self, predictor: Predictor, rows: int) -> None:
        self.predictor, self.scoring = predictor, predictor.model.scoring
        self.sites, self.adapters = predictor.sites, None
        if self.scoring.ttt_rank:
            rank, rate = self.scoring.ttt_rank, self.scoring.ttt_rate
            self.adapters = Adapters(predictor.network, self.sites, rows, rank, rate)
            self.sites = self.adapters.sites

    def spans(self, positions: int) -> Iterator[Span]:
        return text_spans(self.predictor.model, positions)

    def predict(
        self, tokens: Tensor, span: Span, cache: KeyValueCache | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logits before the tilts, and the final log-probabilities. Reads no token past `end`."""
        history = tokens[:, 0 if self.scoring.by_document else span.start : span.end].clamp(0)
        window = history[:, span.start - span.end :]
        logits = self.predictor.logits(window, span.end - span.done, cache, self.sites, True)
        return logits, self.predictor.log_probs(logits, history)

    def read(self, tokens: Tensor, span: Span) -> tuple[Tensor, Tensor]:
        """`predict`, and only then adapt to the span's targets. -1 pads a row that has ended."""
        learns = self.adapters is not None and span.end + 1 < tokens.shape[1]
        with torch.set_grad_enabled(learns):
            logits, log_probs = self.predict(tokens, span)
            if self.adapters and learns:
                targets = tokens[:, span.done + 1 : span.end + 1, None]
                losses = -log_probs.gather(2, targets.clamp(0)) * (targets >= 0)
                self.adapters.learn(losses.sum() / self.scoring.ttt_chunk, len(tokens))
        return logits.detach(), log_probs.detach()
