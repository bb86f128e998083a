"""The model as sampling uses it: it has learned the prompt, and then stands still.

Nothing learns from drawn tokens, since a model that adapts to its own errors decays into noise.
"""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from model.eval.predictor import Predictor
from model.eval.reader import Reader
from model.inference.text import shared_length
from model.nn.context import Context, within
from model.nn.ops import Kernels, Site, sdpa_attention

SHORT_PROMPT = 16  # chunks. LoRA learns from so many just as it does in scoring.
WIDE_CHUNK = 4  # chunks in each step on a longer prompt
LEARNED_TOKENS = 4096  # at a prompt's end, or two windows if that is more
KEYS_AT_ONCE = 256  # a step of all rows attends to a multiple of this, so that few shapes occur
FEW_STEPS = 6  # replays that take less time than one plain pass

ByRow = dict[int, np.ndarray]


class StaticCache(Context):
    """A KV cache whose tensors never change their shape, so that a step can be replayed.

    Each pass says where its tokens stand, so rows may differ in length, and may go back.
    """

    def __init__(self, rows: int, capacity: int) -> None:
        self.rows, self.capacity = rows, capacity
        self.buffers: list[Tensor] = []  # (rows, capacity, ...), by the order of the calls

    def extend(self, row: int, start: int, end: int) -> "StaticCache":
        """For a pass over the positions from `start` to `end` of one row."""
        self.place: tuple[slice | Tensor, slice | Tensor] = slice(row, row + 1), slice(start, end)
        self.chosen, self.keys = slice(row, row + 1), end
        return self

    def step(self, positions: Tensor, keys: int) -> "StaticCache":
        """For a pass over one token of each row, at `positions` (rows, 1), all below `keys`."""
        self.place = torch.arange(self.rows, device=positions.device)[:, None], positions
        self.chosen, self.keys = slice(None), keys
        return self

    def begin(self, tokens: Tensor) -> slice | Tensor:
        self.calls = 0
        self.masks: dict[int, Tensor] = {}  # (rows, 1, time, keys) by span. Layers share them.
        return self.place[1]

    def store(self, x: Tensor, margin: int = 0, fill: int = 0) -> Tensor:
        """Writes x (rows, time, ...) into the next buffer, which opens with `margin` of `fill`."""
        if self.calls == len(self.buffers):
            with torch.inference_mode(False):  # or a recording could not write to it
                shape = self.rows, margin + self.capacity, *x.shape[2:]
                self.buffers.append(torch.full(shape, fill, dtype=x.dtype, device=x.device))
        buffer, self.calls = self.buffers[self.calls], self.calls + 1
        (buffer[:, margin:] if margin else buffer)[self.place] = x
        return buffer

    def attend(self, kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, span: int = 0) -> Tensor:
        keys, values = (self.store(each)[self.chosen, : self.keys] for each in (k, v))
        if q.shape[1] == self.keys:  # nothing came before
            return super().attend(kernels, q, k, v, span)
        if span not in self.masks:
            places, own = torch.arange(self.keys, device=q.device), self.place[1]
            own = places[None, own] if isinstance(own, slice) else own
            visible = within(own[:, None, :, None] - places, span)
            self.masks[span] = torch.where(visible, 0.0, -torch.inf).to(q.dtype)
        return sdpa_attention(q, keys, values, self.masks[span])

    def before(self, x: Tensor, count: int = 1, fill: int = 0) -> list[Tensor]:
        buffer = self.store(x, count, fill)
        return [buffer[:, count - back :][self.place] for back in range(1, count + 1)]


def read_prompt(predictor: Predictor, prompt: list[int]) -> Reader | None:
    """A reader whose LoRA has learned from `prompt`, or None if there is nothing to learn.

    A long prompt is read in one pass: its windows do not overlap, and the steps are fewer and
    larger. The learning rate grows with the root of a step's tokens, as is usual for Adam.
    """
    scoring, length = predictor.model.scoring, predictor.model.config.seq_len
    if not scoring.ttt_rank or len(prompt) <= scoring.ttt_chunk:
        return None
    if len(prompt) > SHORT_PROMPT * scoring.ttt_chunk:
        growth = min(WIDE_CHUNK, max(1, length // scoring.ttt_chunk))
        chunk, rate = growth * scoring.ttt_chunk, min(1.0, growth**0.5 * scoring.ttt_rate)
        wide = replace(scoring, stride=length, ttt_chunk=chunk, ttt_late_chunk=0, ttt_rate=rate)
        predictor, prompt = predictor.with_scoring(wide), prompt[-max(LEARNED_TOKENS, 2 * length) :]
    reader = Reader(predictor)
    reader.learn_from(torch.tensor([prompt], device=predictor.device))
    return reader


def as_one_row(site: Site, x: Tensor) -> Tensor:
    """The rows pose as the time steps of one, so that they share its LoRA weights."""
    return site(x.transpose(0, 1)).transpose(0, 1)


@dataclass
class Window:
    """What the network sees of one row's text."""

    start: int
    cached: list[int]  # its tokens that are in the cache
    adapted: bool  # whether the text is still in the prompt's document, which LoRA has learned


class FrozenModel:
    """The network with LoRA weights that have learned only `prompt`, and a KV cache of one row.

    Of the tilts, only the n-gram table's stays, and only if its strength is fixed.
    """

    def __init__(self, predictor: Predictor, prompt: list[int]) -> None:
        scoring, config = predictor.model.scoring, predictor.model.config
        tilt = 0.0 if scoring.fitted else scoring.tilt
        fixed = replace(scoring, memory=0.0, fit_tilt=False, tilt=tilt)
        self.predictor, self.device = predictor.with_scoring(fixed), predictor.device
        self.length, self.bos_id = config.seq_len, config.bos_id
        # A window that moves keeps half of its tokens or more, though scoring may keep none.
        self.kept = max(self.length - scoring.stride + 1, self.length // 2)
        self.reader = read_prompt(self.predictor, prompt)
        self.windows, self.cache = [Window(0, [], bool(self.reader))], StaticCache(1, self.length)
        # By the number of keys and the use of LoRA. None is for a step that cannot be replayed.
        self.replays: dict[tuple[int, bool], Callable[..., np.ndarray] | None] = {}

    def branch(self, rows: int) -> "FrozenModel":
        """Another, with so many copies of this one's row."""
        other = copy(self)
        other.windows, other.replays = [copy(self.windows[0]) for _ in range(rows)], {}
        other.cache = StaticCache(rows, self.length)
        other.cache.buffers = [torch.cat([each] * rows) for each in self.cache.buffers]
        return other

    def log_probs(self, texts: Mapping[int, list[int]], hurry: bool = False) -> ByRow:
        """By row, (vocab,) for the token after its text. Only tokens that the cache lacks are run.

        Rows that lack one token take a step together. Say `hurry` if many such steps will follow.
        """
        found, steps = ByRow(), dict[bool, dict[int, list[int]]]()
        lone, hurry = len(self.windows) == 1, hurry and self.device.type == "cpu"
        for row, ids in texts.items():
            window = self.window_of(row, ids)
            tokens = ids[window.start :]
            seen, window.cached = shared_length(window.cached, tokens[:-1]), tokens
            history = [tokens[seen - 1] if seen else -1, *tokens[seen:]]  # as the n-grams need it
            new = len(tokens) - seen
            if lone and new <= FEW_STEPS and any(self.replays.values()):
                for at in range(new):
                    entry = [*history[at : at + 2], seen + at]
                    found = self.step({row: entry}, window.adapted, hurry)
            elif new == 1 and self.cache.buffers and (not lone or (hurry and not self.replays)):
                steps.setdefault(window.adapted, {})[row] = [*history, seen]
            else:
                with torch.inference_mode():
                    given = torch.tensor([history], device=self.device)
                    cache = self.cache.extend(row, seen, len(tokens))
                    found[row] = self.run(given, cache, window.adapted)[0].cpu().double().numpy()
        for adapted, rows in steps.items():
            found |= self.step(rows, adapted, hurry)
        return found

    def window_of(self, row: int, ids: list[int]) -> Window:
        """The row's, moved if it does not hold the end of `ids`."""
        window = self.windows[row]
        if ids[-1] == self.bos_id:  # a new document, of which the prompt tells nothing
            self.windows[row] = Window(len(ids) - 1, [], False)
        elif not 0 < len(ids) - window.start <= self.length:
            self.windows[row] = Window(max(0, len(ids) - self.kept), [], window.adapted)
        return self.windows[row]

    def idle(self, window: Window) -> list[int]:
        """A step for a row that takes none. It writes past the row's tokens, or over the last."""
        window.cached = window.cached[: self.length - 1]
        return [0, 0, len(window.cached)]

    def step(self, rows: dict[int, list[int]], adapted: bool, hurry: bool) -> ByRow:
        """`rows` gives each one's previous token, its new one, and that one's position.

        In a `hurry`, a CPU records the step, and replays it from then on.
        """
        table = [rows.get(row) or self.idle(each) for row, each in enumerate(self.windows)]
        reach = 1 + max(position for _, _, position in rows.values())
        keys = min(self.length, reach + -reach % KEYS_AT_ONCE)
        if replay := self.replays.get((keys, adapted)):
            result = replay(table)
        else:
            given = torch.tensor(table, device=self.device)
            run = partial(self.run, given[:, :2], self.cache.step(given[:, 2:], keys), adapted)
            if hurry and (keys, adapted) not in self.replays:
                from model.inference.fuse import record  # which loads numba

                result, self.replays[keys, adapted] = record(run, given, self.cache.buffers)
            else:
                result = torch.inference_mode()(run)().cpu().numpy()
        return {row: result[row].astype(np.float64) for row in rows}

    def run(self, history: Tensor, cache: StaticCache, adapted: bool) -> Tensor:
        """(rows, vocab). `history` (rows, 1 + time) has the token before the new ones too."""
        sites = self.reader.sites(1) if self.reader and adapted else None
        if sites and len(history) > 1:
            sites = {key: partial(as_one_row, site) for key, site in sites.items()}
        logits = self.predictor.logits(history[:, 1:], 1, cache, sites)
        return self.predictor.log_probs(logits, history)[:, 0]
