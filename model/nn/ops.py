"""The network's operations in plain torch, and the table through which faster kernels replace them.

These forms define the network. They are the reference that each kernel in model/kernels must match.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from model.config import ModelConfig

Site = Callable[[Tensor], Tensor]  # one use of a matrix or a table
Send = Callable[[Tensor], Tensor]  # copies a tensor to the device
RMS_EPSILON = 2.0**-23  # fp32's in every number format, so that all devices compute one function


class Linear:
    """A site that nothing has wrapped, so that a fused kernel may take its weight (out, in)."""

    def __init__(self, weight: Tensor, multiply: Callable[..., Tensor] = F.linear) -> None:
        self.weight, self.multiply = weight, multiply

    def __call__(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.weight)


def rms_norm(x: Tensor) -> Tensor:
    """RMSNorm (Zhang and Sennrich, 2019), with no gain."""
    return F.rms_norm(x, x.shape[-1:], eps=RMS_EPSILON)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """As in Gemma 2 (2024)."""
    return cap * torch.tanh(logits / cap)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE (Su et al., 2021) on the first `rope_dims` channels of each head."""
    half = cos.shape[-1]
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([a * cos + b * sin, b * cos - a * sin, rest], dim=-1)


def split_qkv(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Of (batch, time, heads + 2 kv_heads, head_width)."""
    kv_heads = (qkv.shape[2] - heads) // 2
    return qkv.split([heads, kv_heads, kv_heads], dim=2)


def qk_norm_rope(x: Tensor, qkv: Site, rope: Tensor, gain: Tensor) -> tuple[Tensor, ...]:
    """From x's product: q and k after QK-norm (Henry et al., 2020) and RoPE, then v twice.

    v comes once for attention and once for XSA, so that a kernel can add their gradients in
    passing. `rope` is (2, [batch,] time, 1, rope_dims / 2), and `gain` is (heads,).
    """
    heads = qkv(x).unflatten(2, (-1, int(x.shape[2]) // len(gain)))  # a constant in any trace
    (q, k, v), (cos, sin) = split_qkv(heads, len(gain)), rope
    return rotate(rms_norm(q), cos, sin) * gain[:, None], rotate(rms_norm(k), cos, sin), v, v


def sdpa_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Causal, unless there is a mask. q is (batch, time, heads, head_width), as is the result."""
    if q.is_cuda and (mask is not None or q.dtype != torch.bfloat16 or sys.platform == "win32"):
        # Off its flash kernel, which Windows lacks, CUDA shares key heads only in one that stores
        # every score.
        k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    heads = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return heads.transpose(1, 2)


class SegmentKernel(NamedTuple):
    """Causal attention in which no token sees beyond the start of its segment.

    `lay_out(positions, joined, send)` turns each token's place in its segment, (windows, time),
    into the form that `attend(layout, q, k, v)` reads. If windows are `joined`, a segment may run
    on from one into the next.
    """

    lay_out: Callable[[Tensor, bool, Send], Any]
    attend: Callable[[Any, Tensor, Tensor, Tensor], Tensor]


def positions_only(positions: Tensor, joined: bool, send: Send) -> tuple[Tensor, bool]:
    return send(positions), joined


def masked_attention(layout: tuple[Tensor, bool], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The mask is made only here, since those of all a step's micro-batches could fill a GPU."""
    (positions, joined), time = layout, q.shape[1]
    if joined:  # a window's keys begin with those of the one before
        k, v = (torch.cat([each.roll(1, 0), each], 1) for each in (k, v))
    places = torch.arange(k.shape[1], device=q.device)
    back = places[-time:, None] - places
    mask = (back >= 0) & (back <= positions[:, None, :, None])  # (windows, 1, time, keys)
    return sdpa_attention(q, k, v, mask)


MASKED_SEGMENTS = SegmentKernel(positions_only, masked_attention)


def local_attention(kernels: "Kernels", span: int, positions: Tensor, *qkv: Tensor) -> Tensor:
    """Sliding-window attention (Beltagy et al., 2020): a query sees only the last `span` keys.

    The rows are laid end to end and cut into tiles of `span`, which each meet the tile before.
    """
    shape, tokens = qkv[0].shape, positions.numel()

    def tiles(x: Tensor) -> Tensor:
        padding = (0, 0) * (x.dim() - 2) + (0, -tokens % span)
        return F.pad(x.flatten(0, 1), padding).unflatten(0, (-1, span))

    heads = kernels.tile_attention((tiles(positions.clamp(max=span - 1)), True), *map(tiles, qkv))
    return heads.flatten(0, 1)[:tokens].view(shape)


def xsa(heads: Tensor, v: Tensor, gate: Tensor | None, out: Site) -> Tensor:
    """Exclusive self-attention (Zhai, 2026, arXiv:2603.09078), a gate, and the product `out`.

    Each head's output loses its part along the token's own value. `gate` is (batch, time, heads).
    """
    if v.dtype == torch.float16:  # which cannot hold these squares
        return xsa(heads.float(), v.float(), gate, lambda x: out(x.half()))
    grouped = heads.unflatten(2, (v.shape[2], -1))  # (batch, time, kv_heads, group, head_width)
    v = v.unsqueeze(3)
    along = (grouped * v).sum(-1, keepdim=True) / (v * v).sum(-1, keepdim=True).clamp(min=1e-24)
    heads = (grouped - along * v).flatten(2, 3)
    return out((heads if gate is None else heads * gate[..., None]).flatten(2))


def swiglu(z: Tensor, config: ModelConfig) -> Tensor:
    """Shazeer (2020). `z` has the outputs of w_up, then those of w_swish."""
    values, gates = z.chunk(2, dim=-1)
    return values * F.silu(gates)


# The values of `model.activation`. The squared ReLU is Primer's (So et al., 2021).
ACTIVATIONS: dict[str, Callable[[Tensor, ModelConfig], Tensor]] = {
    "leaky_relu_squared": lambda z, config: F.leaky_relu(z, config.mlp_leak).square(),
    "gelu": lambda z, config: F.gelu(z),
    "swiglu": swiglu,
}


def mlp(x: Tensor, up: Site, down: Site, config: ModelConfig) -> Tensor:
    return down(ACTIVATIONS[config.activation](up(x), config))


@dataclass(frozen=True)
class Kernels:
    """What differs between devices. The defaults are the references above, which run anywhere."""

    dtype: torch.dtype = torch.float32  # of activations and products
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] = sdpa_attention
    segment_attention: SegmentKernel = MASKED_SEGMENTS
    tile_attention: Callable[..., Tensor] = masked_attention  # within `local_attention`
    qk_norm_rope: Callable[..., tuple[Tensor, ...]] = qk_norm_rope
    xsa: Callable[..., Tensor] = xsa
    mlp: Callable[..., Tensor] = mlp
    linear: Callable[..., Tensor] = F.linear
    soft_cap: Callable[..., Tensor] = soft_cap
    exp: Callable[..., Tensor] = torch.exp  # of capped logits, in the compiled loss
