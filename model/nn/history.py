"""A KV cache whose tensors another program holds, as ONNX Runtime and transformers do."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from model.nn.context import Context, within
from model.nn.ops import Kernels, sdpa_attention


class History(Context):
    """For one forward pass, which goes on from `past` and leaves `present` for the next.

    A state is (batch, heads, length, width), and has a column for every token so far. `attend` has
    two, and `before` one. Nothing here branches on a length, so one trace serves all lengths.
    """

    def __init__(self, past: Iterable[Tensor] = ()) -> None:
        self.past = list(past)
        self.present: list[Tensor] = []

    def begin(self, tokens: Tensor) -> slice | Tensor:
        seen = self.past[0].shape[2] if self.past else 0
        places = torch.arange(seen + tokens.shape[1], device=tokens.device)
        self.back = places[seen:, None] - places  # (time, length)
        return slice(seen, seen + tokens.shape[1])

    def extend(self, x: Tensor) -> Tensor:
        self.present.append(torch.cat([self.past[len(self.present)], x], 2) if self.past else x)
        return self.present[-1]

    def attend(self, kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, span: int = 0) -> Tensor:
        keys, values = (self.extend(each.transpose(1, 2))[:, :, None] for each in (k, v))
        # The query heads that share a key head get an axis, along which the keys are broadcast.
        # Written out, this exports as fewer operations than scaled_dot_product_attention.
        grouped = q.unflatten(2, (k.shape[2], -1)).permute(0, 2, 3, 1, 4)  # (b, kv, group, time, w)
        scores = (grouped * q.shape[3] ** -0.5) @ keys.transpose(3, 4)
        heads = torch.where(within(self.back, span), scores, -torch.inf).softmax(4) @ values
        return heads.permute(0, 3, 1, 2, 4).flatten(2, 3)

    def before(self, x: Tensor, count: int = 1, fill: int = 0) -> list[Tensor]:
        whole = self.extend(x.reshape(x.shape[0], 1, x.shape[1], -1))[:, 0]
        return [self.shifted(whole, back, fill).reshape(x.shape) for back in range(1, count + 1)]

    def shifted(self, whole: Tensor, back: int, fill: int) -> Tensor:
        """Of (batch, length, width), the columns that lie `back` before the new tokens."""
        time = self.back.shape[0]
        return F.pad(whole, (0, 0, back, 0), value=fill)[:, -time - back : -back]


class PaddedHistory(History):
    """Rows may have padding anywhere, and several documents, which do not see each other.

    `positions` (batch, length) has each column's place in its document, or -1 for padding. It
    covers the past and the new tokens.
    """

    def __init__(self, past: Iterable[Tensor], positions: Tensor) -> None:
        super().__init__(past)
        self.positions = positions

    def begin(self, tokens: Tensor) -> Tensor:
        real, time = self.positions >= 0, tokens.shape[1]
        ranks = real.cumsum(1) - 1  # (batch, length): how many real tokens come before
        self.columns = (~real).int().argsort(dim=1, stable=True)  # by rank
        self.ranks, self.places = ranks[:, -time:], self.positions[:, -time:]
        back = self.ranks[..., None] - ranks[:, None]
        back = back.where(real[:, None] & (back <= self.places[..., None]), -1)
        # What padding sees does not matter, but a softmax needs something.
        self.back = back.masked_fill(self.places[..., None] < 0, 0)  # (batch, time, length)
        return self.places.clamp(min=0)

    def attend(self, kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, span: int = 0) -> Tensor:
        keys, values = (self.extend(each.transpose(1, 2)).transpose(1, 2) for each in (k, v))
        return sdpa_attention(q, keys, values, within(self.back, span)[:, None])

    def shifted(self, whole: Tensor, back: int, fill: int) -> Tensor:
        columns = self.columns.gather(1, (self.ranks - back).clamp(min=0))
        found = whole.take_along_dim(columns[..., None], 1)
        return found.masked_fill(self.places[..., None] < back, fill)
