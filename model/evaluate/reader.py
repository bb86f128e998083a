"""Reading rows of single documents from start to end: predict a span, then learn from it."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from model.evaluate.adapters import ADAPTERS, Adapters
from model.evaluate.memory import MEMORY_REACH
from model.evaluate.predictor import Predictor
from model.export.modelfile import TrainedModel
from model.nn.cache import ChunkCache, KeyValueCache
from model.nn.compiler import compile_graph

ALIGNED = 8  # a GPU's attention pads masks to a multiple of this, and would need other graphs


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
        chunk = (start and scoring.ttt_late_chunk) or scoring.ttt_chunk
        while done < limit:
            end = min(limit, done + chunk) if scoring.ttt_rank else limit
            yield Span(start, done, end)
            done = end
        if done == positions:
            return


def first_needed(model: TrainedModel, span: Span) -> int:
    """The earliest position on which the predictions of `span` directly depend."""
    # The n-gram table's pair may begin before the window, if that is in the same document.
    reach = MEMORY_REACH if model.scoring.memory else model.scoring.by_document
    return max(0, min(span.start, span.done - reach))


def chunk_pass(
    adapters: Adapters, weights: list[Tensor], window: Tensor, past: Tensor, last: int | None = None
) -> tuple[Tensor, Tensor]:
    """The logits of the positions that `past` lacks, and what they add to it."""
    cache = ChunkCache(past)
    if torch.compiler.is_compiling():  # so that only attention sees a length that varies
        torch._check(window.shape[1] == cache.length + adapters.scoring.ttt_chunk)
    logits = adapters.predictor.logits(window, last, cache, adapters.sites(weights), True)
    return logits, torch.stack(cache.added, 2)


class Reader:
    """Its methods take `tokens` (rows, time), which may lack the first `skipped` positions."""

    def __init__(self, predictor: Predictor, rows: int, compiled: bool = False) -> None:
        self.predictor, self.scoring = predictor, predictor.model.scoring
        kind = ADAPTERS[self.scoring.ttt_adapters]
        self.adapters = kind(predictor) if self.scoring.ttt_rank else None
        self.graph = compile_graph(chunk_pass) if compiled else None
        self.restart(rows)

    def restart(self, rows: int) -> None:
        """Forget all, to read `rows` other documents."""
        self.steps = self.start = 0  # the latter, of the window whose keys are kept
        starts = self.adapters.starts if self.adapters else []
        self.state = [[start.expand(rows, *start.shape) for start in starts]]  # until a first step
        if self.adapters and self.scoring.cached:
            token = torch.zeros(1, 1, dtype=torch.int64, device=self.predictor.device)
            like = chunk_pass(self.adapters, self.weights(1), token, token[:, :0])[1]
            self.past = like.new_empty(rows, self.predictor.model.config.seq_len, *like.shape[2:])

    def weights(self, rows: int) -> list[Tensor]:
        return [each[:rows].detach() for each in self.state[0]]

    def spans(self, positions: int) -> Iterator[Span]:
        return text_spans(self.predictor.model, positions)

    def history(self, tokens: Tensor, span: Span, skipped: int = 0) -> Tensor:
        """All that the predictions of `span` may see: it has no token past `end`."""
        first = first_needed(self.predictor.model, span)
        return tokens[:, first - skipped : span.end - skipped].clamp(0)

    def predict(
        self, history: Tensor, span: Span, weights: list[Tensor], cache: KeyValueCache | None = None
    ) -> tuple[Tensor, Tensor]:
        """Logits before the tilts, and the log-probabilities after those of a fixed strength."""
        window, adapters = history[:, span.start - span.end :], self.adapters
        if adapters and self.scoring.cached:
            logits = self.continued(adapters, weights, window.contiguous(), span)
        else:
            sites = adapters.sites(weights) if adapters else None
            logits = self.predictor.logits(window, span.end - span.done, cache, sites, True)
        return logits, self.predictor.log_probs(logits, history)

    def continued(
        self, adapters: Adapters, weights: list[Tensor], window: Tensor, span: Span
    ) -> Tensor:
        """Runs only the span. A window that has moved first gets its keys anew."""
        (rows, time), seen = window.shape, span.done - span.start
        past = self.past[:rows]
        if span.start != self.start and seen == past.shape[1] - self.scoring.stride > 0:
            with torch.no_grad():
                past[:, :seen] = chunk_pass(adapters, weights, window[:, :seen], past[:, :0], 1)[1]
        self.start, kept, run = span.start, past[:, :seen], chunk_pass
        # One graph serves every whole `ttt_chunk`. Odd shapes and late chunks are few.
        usual = rows > 1 and seen > 0 and seen % ALIGNED == 0 and weights[0].requires_grad
        if self.graph and usual and time - seen == self.scoring.ttt_chunk:
            run = self.graph
            for each in (window, kept, *weights):
                torch._dynamo.mark_dynamic(each, [0, 1] if each is window or each is kept else 0)
        logits, past[:, seen:time] = run(adapters, weights, window, kept)
        return logits

    def read(self, tokens: Tensor, span: Span, skipped: int = 0) -> tuple[Tensor, Tensor]:
        """`predict`, and only then adapt to the span's targets. -1 pads a row that has ended."""
        rows, end = len(tokens), span.end - skipped
        learns = self.adapters is not None and end + 1 < tokens.shape[1]
        # A lone BOS gives queries and keys only rounding noise, which so small an epsilon follows.
        learns &= span.end > 1 or self.scoring.ttt_adapters == "fixed"
        weights = [each.requires_grad_(learns) for each in self.weights(rows)]
        with torch.set_grad_enabled(learns):
            logits, log_probs = self.predict(self.history(tokens, span, skipped), span, weights)
            if self.adapters and learns:
                targets = tokens[:, span.done - skipped + 1 : end + 1, None]
                losses = -log_probs.gather(2, targets.clamp(0)) * (targets >= 0)
                loss = losses.sum() / self.scoring.ttt_chunk
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                self.state = self.state if self.steps else self.adapters.new_state(rows)
                self.steps += 1
                state = ([each[:rows] for each in kind] for kind in self.state)
                self.adapters.step(self.steps, [*gradients], *state)
        return logits.detach(), log_probs.detach()
