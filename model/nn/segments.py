"""Causal attention within segments, so that no token sees an earlier document.

A segment opens at each BOS, at the start of a row, and when the one before it is a window long.
Tokens come as (windows, time). Where windows are `joined`, a segment may run on into the next.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from model.nn.parts import sdpa_attention

MASK_BLOCK = 128
Send = Callable[[Tensor], Tensor]  # to the device


class Segments(NamedTuple):
    positions: Tensor  # (windows, time): each token's place in its segment
    layout: Any  # the same, in the form that one kernel reads


class SegmentKernel(NamedTuple):
    lay_out: Callable[[Tensor, bool, Send], Any]  # positions, joined, send
    attend: Callable[[Any, Tensor, Tensor, Tensor], Tensor]  # layout, q, k, v

    def segments(self, positions: Tensor, joined: bool, send: Send = Tensor.detach) -> Segments:
        """Made outside compiled code, which would be free to rearrange what a kernel reads.

        From positions on the host, they are made with no wait for the device.
        """
        return Segments(send(positions), self.lay_out(positions, joined, send))


def segment_positions(opens: Tensor, row: int = 1, longest: int = 0) -> Tensor:
    """`opens` (windows, time) marks each BOS. A row is `row` windows.

    No segment has over `longest` tokens, which is at most a window, and by default just that.
    """
    windows, time = opens.shape
    rows = pad(opens, (0, 0, 0, -windows % row)).reshape(-1, row * time)
    places = torch.arange(row * time, device=opens.device)
    in_document = places - (places * rows).cummax(1).values
    return (in_document % (longest or time)).view(-1, time)[:windows]


def one_before(x: Tensor, segments: Segments | None, first: int) -> Tensor:
    """At each token of `x` (windows, time, ...), the value of the one before it, or `first`."""
    if segments is None:
        return pad(x[:, :-1], (0, 0) * (x.dim() - 2) + (1, 0), value=first)
    opens = (segments.positions == 0).view(x.shape[:2] + (1,) * (x.dim() - 2))
    return x.flatten(0, 1).roll(1, 0).view_as(x).masked_fill(opens, first)


def dense_mask(positions: Tensor, joined: bool, send: Send) -> Tensor:
    """(windows, 1, time, keys). A joined window's keys begin with those of the one before."""
    positions, time = send(positions), positions.shape[1]
    places = torch.arange(time * (1 + joined), device=positions.device)
    back = places[-time:, None] - places
    return (back >= 0) & (back <= positions[:, None, :, None])


def dense_attention(mask: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if mask.shape[-1] > k.shape[1]:
        k, v = (torch.cat([each.roll(1, 0), each], 1) for each in (k, v))
    return sdpa_attention(q, k, v, mask)


def block_lists(positions: Tensor, joined: bool, send: Send) -> BlockMask:
    """Which blocks of keys each block of queries visits, with the windows laid end to end."""
    time = positions.numel()
    positions = pad(send(positions).flatten(), (0, -time % MASK_BLOCK))
    starts = (torch.arange(len(positions), device=positions.device) - positions).int()
    blocks = torch.arange(len(starts) // MASK_BLOCK, device=starts.device)
    earliest = starts[None, None, ::MASK_BLOCK, None]  # (1, 1, query blocks, 1)
    latest = starts[None, None, MASK_BLOCK - 1 :: MASK_BLOCK, None]
    seen = (earliest // MASK_BLOCK <= blocks) & (blocks <= blocks[:, None])
    whole = (latest <= blocks * MASK_BLOCK) & (blocks < blocks[:, None])  # needs no mask inside

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        order = chosen.int().argsort(dim=-1, descending=True, stable=True)
        return chosen.sum(-1).int(), order.int().contiguous()

    def allowed(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[query] <= key) & (key <= query)

    return BlockMask.from_kv_blocks(
        *listed(seen & ~whole), *listed(whole), MASK_BLOCK, allowed, (time, time)
    )


@cache
def compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention)


def block_attention(mask: BlockMask, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    rows = [each.flatten(0, 1)[None].transpose(1, 2) for each in (q, k, v)]
    # Flex attention skips blocks only when compiled, so it always is.
    flex: Any = flex_attention if torch.compiler.is_compiling() else compiled_flex()
    return flex(*rows, block_mask=mask, enable_gqa=True).transpose(1, 2).reshape(q.shape)


def segment_bounds(positions: Tensor, joined: bool, send: Send) -> Tensor:
    """(segments + 1,): where each opens, with the windows laid end to end, and the end."""
    bounds = send((pad(positions.flatten(), (0, 1)) == 0).nonzero()[:, 0].int())
    torch._dynamo.mark_dynamic(bounds, 0)  # one graph, whatever the number of segments
    return bounds


def varlen_attention(bounds: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flash_attn_interface import flash_attn_varlen_func

    rows, most = [each.flatten(0, 1) for each in (q, k, v)], q.shape[1]
    of_keys = bounds.view(-1)  # torch 2.13 cannot trace one tensor given twice
    return flash_attn_varlen_func(*rows, bounds, of_keys, most, most, causal=True).view(q.shape)


DENSE_SEGMENTS = SegmentKernel(dense_mask, dense_attention)
FLEX_SEGMENTS = SegmentKernel(block_lists, block_attention)  # has no backward pass on a CPU
FLASH_SEGMENTS = SegmentKernel(segment_bounds, varlen_attention)
