"""How a forward pass sees earlier positions.

A part of the network looks back in one of two ways: `context.attend`, or `context.before`. The
context knows where documents begin and what a cache holds. So such a part needs no other code to
work in training, scoring, sampling and compression.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from model.nn.ops import Kernels, SegmentKernel, Send, local_attention


def within(back: Tensor, span: int) -> Tensor:
    """Whether a query sees a key that lies `back` positions before it."""
    return (back >= 0) & (back < span) if span else back >= 0


class Context:
    """The plainest one: each row is one document, and begins with these tokens."""

    def begin(self, tokens: Tensor) -> slice | Tensor:
        """Starts a forward pass. Returns the tokens' positions, as an index into a table."""
        return slice(tokens.shape[1])

    def attend(self, kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, span: int = 0) -> Tensor:
        """Causal attention, to the last `span` tokens unless that is 0.

        q and the result are (batch, time, heads, head_width).
        """
        if 0 < span < q.shape[1]:
            positions = torch.arange(q.shape[1], device=q.device).expand(q.shape[:2])
            return local_attention(kernels, span, positions, q, k, v)
        return kernels.attention(q, k, v)

    def before(self, x: Tensor, count: int = 1, fill: int = 0) -> list[Tensor]:
        """x (batch, time, ...) as it was 1, 2, ... `count` positions earlier.

        Where that is before the document's start, the value is `fill`.
        """
        inner, time = (0, 0) * (x.dim() - 2), x.shape[1]
        return [
            F.pad(x[:, :-back], (*inner, min(back, time), 0), value=fill)
            for back in range(1, count + 1)
        ]


class Segments(Context):
    """Document masking: rows hold several documents, and no token sees an earlier one.

    A segment opens at each BOS, at the start of a row, and when the one before it is a window long.
    Make this outside compiled code, which would be free to rearrange the layout that a kernel
    reads. From `positions` on the host, it is made with no wait for the device.
    """

    def __init__(
        self,
        positions: Tensor,
        kernel: SegmentKernel,
        joined: bool = False,
        send: Send = Tensor.detach,
    ) -> None:
        self.positions = send(positions)  # (windows, time): each token's place in its segment
        self.layout = kernel.lay_out(positions, joined, send)

    def begin(self, tokens: Tensor) -> Tensor:
        return self.positions

    def attend(self, kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, span: int = 0) -> Tensor:
        if 0 < span < q.shape[1]:
            return local_attention(kernels, span, self.positions, q, k, v)
        return kernels.segment_attention.attend(self.layout, q, k, v)

    def before(self, x: Tensor, count: int = 1, fill: int = 0) -> list[Tensor]:
        places = self.positions.view(x.shape[:2] + (1,) * (x.dim() - 2))
        end_to_end = x.flatten(0, 1)  # a segment may run on into the next window
        return [
            end_to_end.roll(back, 0).view_as(x).masked_fill(places < back, fill)
            for back in range(1, count + 1)
        ]


def segment_positions(opens: Tensor, row: int = 1, longest: int = 0) -> Tensor:
    """Each token's place in its segment. `opens` (windows, time) marks each BOS.

    A row is `row` windows. No segment has over `longest` tokens, which by default is a window.
    """
    windows, time = opens.shape
    rows = F.pad(opens, (0, 0, 0, -windows % row)).reshape(-1, row * time)
    places = torch.arange(row * time, device=opens.device)
    in_document = places - (places * rows).cummax(1).values
    return (in_document % (longest or time)).view(-1, time)[:windows]


class Cache(Context):
    """The KV cache. Each row is one document, and each forward pass is fed only its new tokens.

    Every call of `attend` or `before` has a state of its own, found by the order of the calls. So a
    layer that runs twice has two. Gradients reach only the new tokens.

    With a `capacity`, keys and values are written in place, which is fastest for single tokens.
    Without one, no tensor changes, so the pass can be differentiated, compiled and exported.
    """

    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        self.histories: list[Tensor] = []  # (batch, length, ...): the tokens, then keys and values
        self.tails: list[Tensor] = []  # (batch, count, ...): the last inputs of `before`
        self.buffers: list[Tensor] = []  # (batch, capacity, ...), which the histories are views of

    @property
    def length(self) -> int:
        return self.histories[0].shape[1] if self.histories else 0

    def fork(self, rows: int | None = None) -> "Cache":
        """A cache to come back to, or one of the first `rows` only. No tensor is copied.

        With a capacity, feeding a fork spoils the forks that are longer than it was.
        """
        other = Cache(self.capacity)
        other.histories = [each[:rows] for each in self.histories]
        other.tails = [each[:rows] for each in self.tails]
        other.buffers = [each[:rows] for each in self.buffers]
        return other

    def begin(self, tokens: Tensor) -> slice:
        self.seen, self.next_history, self.next_tail = self.length, 0, 0
        self.extend(tokens)
        return slice(self.seen, self.seen + tokens.shape[1])

    def extend(self, x: Tensor) -> Tensor:
        """Appends x (batch, time, ...) to the next history, and returns all of that."""
        slot, self.next_history = self.next_history, self.next_history + 1
        if slot == len(self.histories):
            self.histories.append(x[:, :0])
            if self.capacity:
                self.buffers.append(x.new_empty(len(x), self.capacity, *x.shape[2:]))
        if self.capacity:
            whole = self.buffers[slot][:, : self.seen + x.shape[1]]
            whole[:, self.seen :] = x
        else:
            whole = torch.cat([self.histories[slot], x], 1)
        self.histories[slot] = whole.detach()
        return whole

    def attend(self, kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, span: int = 0) -> Tensor:
        keys, values = (self.extend(each).transpose(1, 2) for each in (k, v))
        if self.seen == 0:
            return super().attend(kernels, q, k, v, span)
        time, kv_heads = k.shape[1:3]
        if span:
            keys, values = (each[:, :, 1 - span - time :] for each in (keys, values))
        # The query heads that share a key head pose as its time steps, so no key is copied.
        grouped = q.unflatten(2, (kv_heads, -1)).permute(0, 2, 3, 1, 4)  # (b, kv, group, time, w)
        mask = None  # a single new token sees every key
        if time > 1:
            places = torch.arange(keys.shape[2], device=q.device)
            mask = within(places[-time:, None] - places, span).repeat(grouped.shape[2], 1)
        heads = F.scaled_dot_product_attention(grouped.flatten(2, 3), keys, values, mask)
        return heads.unflatten(2, (-1, time)).permute(0, 3, 1, 2, 4).reshape(q.shape)

    def before(self, x: Tensor, count: int = 1, fill: int = 0) -> list[Tensor]:
        slot, self.next_tail = self.next_tail, self.next_tail + 1
        if slot == len(self.tails):
            self.tails.append(x.new_full((len(x), count, *x.shape[2:]), fill))
        whole = torch.cat([self.tails[slot], x], 1)
        self.tails[slot] = whole[:, x.shape[1] :].detach().clone()
        return [whole[:, count - back : -back] for back in range(1, count + 1)]
