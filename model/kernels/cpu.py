"""Kernels for training on a CPU: attention in tiles, and a tanh and an exp for the loss.

The CPU's SDPA is slow in bf16, and computes every score that a mask hides. Here attention is
batched products and a softmax, for a tile of queries at a time, which meets only the keys that it
may see. Short windows are plain torch, which the compiler fuses. Long ones keep no probabilities
for the backward pass, so their memory is linear in the length (Rabe and Staats, 2021,
arXiv:2112.05682).

Inside, q is (rows, time, group, head_width) and k and v are (rows, time, head_width), with a row
for each key head of each window. `starts` (windows, time) is the first key that each query sees.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from model.nn.ops import SegmentKernel, Send, sdpa_attention

TILE = 64  # positions
SHORT = 256  # the longest row whose tiles the compiler unrolls
Tile = tuple[slice, slice, Tensor]  # queries, keys, probabilities (rows, queries x group, keys)


def key_bias(starts: Tensor, queries: slice, keys: slice) -> Tensor:
    """(windows, 1, queries, 1, keys): 0, or far below any score where a key is hidden."""
    query, key = (torch.arange(each.start, each.stop).float() for each in (queries, keys))
    # Arithmetic on floats is vectorised, and masked_fill is not.
    margin = torch.minimum(key - starts[:, queries, None], query[:, None] - key)
    return margin.clamp_(-1, 0).mul_(1e30)[:, None, :, None]


def tile_probabilities(q: Tensor, k: Tensor, starts: Tensor, bias: Tensor | None) -> Iterator[Tile]:
    """Short rows come with their whole `bias`. Long ones skip the keys of earlier documents."""
    time = q.shape[1]
    for start in range(0, time, TILE):
        queries = slice(start, min(start + TILE, time))
        first = int(starts[:, start].min()) // TILE * TILE if bias is None else 0
        keys = slice(first, queries.stop)
        scores = q[:, queries].flatten(1, 2) @ k[:, keys].mT
        # (windows, kv_heads, queries, group, keys)
        shape = len(starts), -1, queries.stop - start, q.shape[2], scores.shape[2]
        if bias is None:  # in place, so that the tile stays in the cache
            latest = min(start, int(starts[:, queries].max()))
            for edge in (slice(first, latest), queries):  # every query sees the keys between
                part = scores.view(shape)[..., edge.start - first : edge.stop - first]
                part.add_(key_bias(starts, queries, edge).to(q.dtype))
            yield queries, keys, torch.softmax(scores, -1, out=scores)
        else:
            probs = (scores.view(shape) + bias[:, :, queries, :, keys]).softmax(-1)
            yield queries, keys, probs.to(q.dtype).view_as(scores)


def mix_values(q: Tensor, v: Tensor, tiles: Iterable[Tile]) -> Tensor:
    return torch.cat([probs @ v[:, keys] for _, keys, probs in tiles], 1).view(q.shape)


def attention_gradients(
    q: Tensor, k: Tensor, v: Tensor, tiles: Iterable[Tile], grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """By hand, since autograd's would leave the keys' transposed, and slow what reads them."""
    exact = torch.promote_types(q.dtype, torch.float32)  # a key's gradient is a sum over tiles
    dq, dk, dv = [], k.new_zeros(k.shape, dtype=exact), v.new_zeros(v.shape, dtype=exact)
    for queries, keys, probs in tiles:
        dheads = grad[:, queries].flatten(1, 2)
        dv[:, keys].add_(probs.mT @ dheads)
        dscores = torch._softmax_backward_data(dheads @ v[:, keys].mT, probs, -1, q.dtype)
        dq.append(dscores @ k[:, keys])
        dk[:, keys].add_(dscores.mT @ q[:, queries].flatten(1, 2))
    return torch.cat(dq, 1).view(q.shape), dk.to(k.dtype), dv.to(v.dtype)


# Which keys a long row skips depends on the data, so the compiler must call these as they are.


@torch.library.custom_op("bese::long_forward", mutates_args=())
def long_forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> Tensor:
    return mix_values(q, v, tile_probabilities(q, k, starts, None))


@torch.library.custom_op("bese::long_backward", mutates_args=())
def long_backward(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return attention_gradients(q, k, v, tile_probabilities(q, k, starts, None), grad)


long_forward.register_fake(lambda q, *rest: q.new_empty(q.shape))
long_backward.register_fake(lambda *given: tuple(x.new_empty(x.shape) for x in given[:3]))


class TiledAttention(torch.autograd.Function):
    """Short rows save their probabilities, and long ones compute them again."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, bias: Tensor | None
    ) -> Tensor:
        tiles = [] if bias is None else [*tile_probabilities(q, k, starts, bias)]
        ctx.save_for_backward(q, k, v, starts, *(probs for _, _, probs in tiles))
        return mix_values(q, v, tiles) if tiles else long_forward(q, k, v, starts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, starts, *saved = ctx.saved_tensors
        if not saved:
            return *long_backward(q, k, v, starts, grad.contiguous()), None, None
        ends = [probs.shape[2] for probs in saved]
        tiles = [(slice(n * TILE, end), slice(end), saved[n]) for n, end in enumerate(ends)]
        return *attention_gradients(q, k, v, tiles, grad.contiguous()), None, None


class Visible(NamedTuple):
    """The keys that each query sees."""

    starts: Tensor
    bias: Tensor | None  # of short rows. Made within the softmax, it would double that one's time.


def visible_keys(positions: Tensor, joined: bool, send: Send) -> Visible:
    """Joined windows become one long one."""
    positions = positions.reshape(1, -1) if joined else positions
    whole = slice(0, positions.shape[1])
    starts = (torch.arange(whole.stop) - positions).float()
    return Visible(starts, key_bias(starts, whole, whole) if whole.stop <= SHORT else None)


def attend_visible(visible: Visible, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From the network's (windows, time, heads, head_width) to rows, and back."""
    (starts, bias), (kv_heads, width) = visible, k.shape[2:]
    time = starts.shape[1]

    def rows_of(x: Tensor) -> Tensor:
        x = x.reshape(-1, time, kv_heads, x.shape[2] // kv_heads, width).transpose(1, 2)
        return x.flatten(0, 1).contiguous()

    rows = rows_of(q), rows_of(k * width**-0.5).squeeze(2), rows_of(v).squeeze(2)
    heads = TiledAttention.apply(*rows, starts, bias)
    return heads.unflatten(0, (-1, kv_heads)).transpose(1, 2).reshape(q.shape)


TILED_SEGMENTS = SegmentKernel(visible_keys, attend_visible)
CAUSAL = key_bias(torch.zeros(1, SHORT), slice(0, SHORT), slice(0, SHORT))


def tiled_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    time = q.shape[1]
    if time > 2 * SHORT and q.dtype == torch.float32:  # here alone, SDPA is the faster
        return sdpa_attention(q, k, v)
    return attend_visible(Visible(torch.zeros(1, time), CAUSAL if time <= SHORT else None), q, k, v)


def paired_tiles(layout: tuple[Tensor, bool], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For `local_attention`, whose tiles all have one shape, and so make one batch."""
    (tiles, span, kv_heads, width), positions = k.shape, layout[0]
    queries = q.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)
    keys, values = (
        torch.cat([F.pad(x[:-1], (0, 0, 0, 0, 0, 0, 1, 0)), x], 1).transpose(1, 2)
        for x in (k * width**-0.5, v)
    )
    starts = (torch.arange(2 * span) - F.pad(positions, (span, 0))).float()
    bias = key_bias(starts, slice(span, 2 * span), slice(0, 2 * span))
    probs = ((queries @ keys.mT).unflatten(2, (span, -1)) + bias).softmax(-1).to(q.dtype)
    heads = (probs.flatten(2, 3) @ values).view(tiles, kv_heads, span, -1, width)
    return heads.transpose(1, 2).reshape(q.shape)


# Compiled code calls a library for each vector's tanh and exp. These are inlined instead, which
# makes the loss of a small model over twice as fast.


class RationalTanh(torch.autograd.Function):
    """Lambert's continued fraction. It is within 1e-6 up to 3, and within 1e-4 beyond."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.clamp(-4.97, 4.97)  # where the fraction reaches 1
        s = x.square()
        above = x * (135135 + s * (17325 + s * (378 + s)))
        y = above / (135135 + s * (62370 + s * (3150 + 28 * s)))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * (1 - ctx.saved_tensors[0].square())


class PolynomialExp(torch.autograd.Function):
    """Taylor's series of exp(x / 128), to the 128th. Within 2e-5 up to 30, and 3e-4 up to 60."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x * (1 / 128)
        y = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
        y = (y**16) ** 8  # the compiler turns powers below 32 into squares
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]


def cpu_soft_cap(logits: Tensor, cap: float) -> Tensor:
    if torch.compiler.is_compiling():
        return cap * RationalTanh.apply(logits * (1 / cap))
    return (2 * cap * torch.sigmoid(logits * (2 / cap))).sub_(cap)  # MKL's tanh is slow


def cpu_exp(x: Tensor) -> Tensor:
    return PolynomialExp.apply(x)
