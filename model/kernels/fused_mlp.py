"""The MLP in Triton, with its activation inside the products, so one hidden tensor is stored.

The slope of h = leaky_relu(z)^2 follows from h and the sign of z, so z itself is never written.
The sign is kept in h's last bit. That doubles h's rounding error, as squaring a rounded z does.
Both widths must be multiples of 8.
"""

from typing import Any

import torch
from torch import Tensor

from model.config import ModelConfig
from model.kernels.triton import (
    TILE_ROWS,
    Tiled,
    Tiling,
    constexpr,
    launch_product,
    opaque,
    plain_for_wrapped,
    tl,
)
from model.nn import ops
from model.nn.ops import Linear

TILINGS = (Tiling(128, 4, 2), Tiling(256))  # the challenge's records use the second


def mlp_kernel(
    x: "Any",  # (tokens, width): the MLP's input, or the gradient of its output
    weight: "Any",  # w_up, or w_down
    out: "Any",  # (tokens, units): h, or the gradient of z
    hidden: "Any",  # None, or h
    tokens: "Any",
    PRODUCT: constexpr,
    PROGRAMS: constexpr,
    INPUTS: constexpr,
    ACROSS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    UPCAST: constexpr,
    LEAK: constexpr,
) -> None:
    last_bit: tl.constexpr = 1 << (32 - out.dtype.primitive_bitwidth)  # among the bits of fp32
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS) * ACROSS, PROGRAMS, flatten=True):
        top, left = tile // ACROSS * ROWS, tile % ACROSS * COLUMNS
        total = PRODUCT(x, weight, top, left, INPUTS, hidden is not None, UPCAST)
        # By halves, which leaves shared memory to the next tile's loads.
        halves = total.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        for half in tl.static_range(2):
            value, corner = halves[half], [top, left + half * (COLUMNS // 2)]
            if hidden is None:
                sign = tl.where(value > 0, 0, last_bit)
                value = tl.where(value > 0, value, LEAK * value)
                bits = (value * value).to(tl.int32, bitcast=True)
                # The nearest number whose last bit is the sign.
                nearest = ((bits + last_bit - sign) & (-2 * last_bit)) | sign
                value = nearest.to(tl.float32, bitcast=True)
            else:
                h = hidden.load(corner).to(tl.float32)
                positive = (h.to(tl.int32, bitcast=True) & last_bit) == 0
                value *= tl.sqrt(h) * tl.where(positive, 2.0, -2.0 * LEAK)
            out.store(corner, value.to(out.dtype))


@opaque
def mlp_product(
    x: Tensor, weight: Tensor, hidden: Tensor | None, leak: float, tiling: list[int]
) -> Tensor:
    backward = hidden is not None
    out = x.new_empty(len(x), weight.shape[backward])
    halves = [None if t is None else Tiled(t, TILE_ROWS, tiling[0] // 2) for t in (out, hidden)]
    launch_product(mlp_kernel, x, weight, backward, Tiling(*tiling), *halves, LEAK=leak)
    return out


class FusedMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, down: Tensor, leak: float, tiling: Tiling
    ) -> Tensor:
        ctx.settings = leak, [*tiling]
        hidden = mlp_product(x, up, None, *ctx.settings)
        ctx.save_for_backward(x, up, down, hidden)
        return hidden @ down.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, up, down, hidden = ctx.saved_tensors
        dz = mlp_product(grad.contiguous(), down, hidden, *ctx.settings)
        return dz @ up, dz.T @ x, grad.T @ hidden, None, None


@plain_for_wrapped(ops.mlp)
def fused_mlp(x: Tensor, up: Linear, down: Linear, config: ModelConfig, tiling: Tiling) -> Tensor:
    rows = x.flatten(0, 1).contiguous()
    return FusedMlp.apply(rows, up.weight, down.weight, config.mlp_leak, tiling).view(x.shape)
