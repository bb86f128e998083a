"""The parts of a layer in plain torch. They define the network: a faster kernel must match them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import (
    gelu,
    leaky_relu,
    linear,
    rms_norm,
    scaled_dot_product_attention,
    silu,
)

from model.config import ModelConfig

Site = Callable[[Tensor], Tensor]  # one use of a large weight
RMS_EPSILON = 2.0**-23  # fp32's in every number format, so that all devices compute one function
GATE_INPUTS = 12  # the first channels, which are all that a gate reads


class Product:
    """A site that nothing has wrapped, so that a kernel may take its weight."""

    def __init__(self, weight: Tensor, multiply: Callable[..., Tensor] = linear) -> None:
        self.weight, self.multiply = weight, multiply  # (out, in)

    def __call__(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.weight)


def last_outputs(site: Site, x: Tensor, count: int) -> Tensor:
    if isinstance(site, Product):
        return site.multiply(x, site.weight[-count:])
    return site(x)[..., -count:].contiguous()


def rms(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=RMS_EPSILON)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(logits / cap)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([a * cos + b * sin, b * cos - a * sin, rest], dim=-1)


def qkv_parts(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    kv_heads = (qkv.shape[2] - heads) // 2
    return qkv.split([heads, kv_heads, kv_heads], dim=2)


def split_heads(qkv: Tensor, rope: Tensor, gain: Tensor) -> tuple[Tensor, ...]:
    """q, k and v for attention, from (batch, time, heads + 2 kv_heads, head_width); then v again.

    v comes once for each of its two uses, so that a kernel can add their gradients in passing.
    `rope` is (2, [batch,] time, 1, rope_dims / 2), and `gain` is (heads,).
    """
    (q, k, v), (cos, sin) = qkv_parts(qkv, len(gain)), rope
    return rotate(rms(q), cos, sin) * gain[:, None], rotate(rms(k), cos, sin), v, v


def sdpa_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Causal, unless there is a mask. q is (batch, time, heads, head_width), as is the result."""
    if q.is_cuda and (mask is not None or q.dtype != torch.bfloat16):
        # Off its flash kernel, CUDA shares key heads only in one that stores every score.
        k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if mask is None:
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(
            1, 2
        )
    return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)


def remove_own_value(heads: Tensor, v: Tensor, gate: Tensor | None) -> Tensor:
    """Take out of each head's output its part along the token's own value, then gate it."""
    grouped = heads.unflatten(2, (v.shape[2], -1))  # (batch, time, kv_heads, group, head_width)
    v = v.unsqueeze(3)
    along = (grouped * v).sum(-1, keepdim=True) / (v * v).sum(-1, keepdim=True).clamp(min=1e-24)
    heads = (grouped - along * v).flatten(2, 3)
    return heads if gate is None else heads * gate[..., None]


def swiglu(z: Tensor, config: ModelConfig) -> Tensor:
    values, gates = z.chunk(2, dim=-1)  # of w_up and of w_swish
    return values * silu(gates)


# The values of `model.activation`.
ACTIVATIONS: dict[str, Callable[[Tensor, ModelConfig], Tensor]] = {
    "leaky_relu_squared": lambda z, config: leaky_relu(z, config.mlp_leak).square(),
    "gelu": lambda z, config: gelu(z),
    "swiglu": swiglu,
}


def mlp(x: Tensor, up: Site, down: Site, config: ModelConfig) -> Tensor:
    return down(ACTIVATIONS[config.activation](up(x), config))
