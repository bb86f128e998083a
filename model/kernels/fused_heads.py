"""Triton kernels for what comes before and after attention: QK-norm with RoPE, and XSA."""

import math
from typing import Any

import torch
from torch import Tensor

from model.kernels.triton import (
    TILE_ROWS,
    Tiled,
    Tiling,
    constexpr,
    launch,
    launch_product,
    opaque,
    plain_for_wrapped,
    tl,
)
from model.nn import ops
from model.nn.ops import RMS_EPSILON, Linear, split_qkv


def rows_at_once(width: int) -> int:
    """For a kernel that works along rows of `width`: 16 bf16 values for each of 128 threads."""
    return max(1, 2048 // width)


# The product that gives q, k and v, with QK-norm and RoPE. A head's width must be a power of 2, as
# must `rope_dims`.


def qkv_kernel(
    x: "Any",
    weight: "Any",
    out: "Any",  # (tokens, all heads x WIDTH)
    rope: "Any",
    gain: "Any",
    scales: "Any",  # (tokens, query and key heads): what each was multiplied by
    time: "Any",
    tokens: "Any",
    PRODUCT: constexpr,
    PROGRAMS: constexpr,
    INPUTS: constexpr,
    ACROSS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    UPCAST: constexpr,
    HEADS: constexpr,
    NORMED: constexpr,  # heads of q and k
    WIDTH: constexpr,
    HALF: constexpr,
    EPSILON: constexpr,
) -> None:
    lane = tl.arange(0, WIDTH)[None, :]
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS) * ACROSS, PROGRAMS, flatten=True):
        top, left = tile // ACROSS * ROWS, tile % ACROSS * COLUMNS
        total = PRODUCT(x, weight, top, left, INPUTS, False, UPCAST)
        token, pair = top + tl.arange(0, ROWS)[:, None], total.reshape(ROWS, 2, WIDTH)
        angles = rope + token % time * HALF + lane % HALF
        cos = tl.load(angles, lane < 2 * HALF, 1.0).to(tl.float32)
        sin = tl.load(angles + time * HALF, lane < 2 * HALF, 0.0).to(tl.float32)
        values = pair.permute(0, 2, 1).split()
        for member in tl.static_range(2):
            value, head = values[member], left // WIDTH + member
            scale = tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / WIDTH + EPSILON)
            scale *= tl.load(gain + head, head < HEADS, 1.0).to(tl.float32)
            tl.store(scales + token * NORMED + head, scale, (token < tokens) & (head < NORMED))
            a, b = value.reshape(ROWS, WIDTH // (2 * HALF), 2, HALF).permute(0, 1, 3, 2).split()
            other = tl.join(b, -a).permute(0, 1, 3, 2).reshape(ROWS, WIDTH)
            value = tl.where(head < NORMED, (value * cos + other * sin) * scale, value)
            out.store([top, head * WIDTH], value.to(out.dtype))


def rope_gradient_kernel(
    x: "Any",  # q or k as they came out, within qkv
    rope: "Any",
    scales: "Any",
    out: "Any",  # the product's gradient, at x's place in it
    grad: "Any",
    gain: "Any",  # for q, with its gradient at each token
    dgain: "Any",
    dv: "Any",  # for k: v's gradients from attention and from XSA, whose sum goes after k's
    dv_xsa: "Any",
    count: "Any",  # of rows. A row is one head of one token.
    time: "Any",
    STRIDE: constexpr,
    HEADS: constexpr,
    NORMED: constexpr,
    HALF: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, WIDTH)
    # These lanes lie side by side, which allows wide loads.
    partner = tl.max_contiguous(tl.multiple_of(lane ^ HALF, HALF), HALF)[None, :]
    angle = tl.max_contiguous(tl.multiple_of(lane % HALF, HALF), HALF)[None, :]
    lane, token, head = lane[None, :], row // HEADS, row % HEADS
    real, rotated = row < count, (row < count) & (lane < 2 * HALF)
    in_qkv = token.to(tl.int64) * STRIDE + head * WIDTH  # the row's offset there,
    alone = row.to(tl.int64) * WIDTH  # and in a tensor of its own

    angles = rope + token % time * HALF + angle
    cos = tl.load(angles, rotated, 1.0).to(tl.float32)
    sin = tl.load(angles + time * HALF, rotated, 0.0).to(tl.float32) * tl.where(lane < HALF, 1, -1)
    inv_gain = 1.0 if gain is None else 1 / tl.load(gain + head).to(tl.float32)
    normed = tl.load(x + in_qkv + lane, real, 0.0).to(tl.float32) * inv_gain
    own = tl.load(grad + alone + lane, real, 0.0).to(tl.float32)
    dot = tl.sum(own * normed, 1, keep_dims=True)
    other = tl.load(grad + alone + partner, rotated, 0.0).to(tl.float32)
    other -= tl.load(x + in_qkv + partner, rotated, 0.0).to(tl.float32) * inv_gain * (dot / WIDTH)
    unrotated = (own - normed * (dot / WIDTH)) * cos - other * sin
    tl.store(out + in_qkv + lane, unrotated * tl.load(scales + token * NORMED + head, real), real)
    if dgain is not None:
        tl.store(dgain + row, dot, real)
    if dv is not None:
        total = tl.load(dv + alone + lane, real).to(tl.float32)
        total += tl.load(dv_xsa + alone + lane, real).to(tl.float32)
        tl.store(out + in_qkv + HEADS * WIDTH + lane, total, real)


@opaque
def qkv_product(
    x: Tensor, weight: Tensor, rope: Tensor, gain: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    qkv, normed = x.new_empty(len(x), len(weight)), (len(weight) // width + len(gain)) // 2
    scales = x.new_empty(len(x), normed, dtype=torch.float32)
    given = Tiled(qkv, TILE_ROWS, width), rope, gain, scales, rope.shape[1:-1].numel()
    sizes = {"HEADS": len(gain), "NORMED": normed, "WIDTH": width, "HALF": rope.shape[-1]}
    tiling = Tiling(2 * width)
    launch_product(qkv_kernel, x, weight, False, tiling, *given, **sizes, EPSILON=RMS_EPSILON)
    return qkv, scales


@opaque
def rope_gradient(
    qkv: Tensor, rope: Tensor, gain: Tensor, scales: Tensor, grads: list[Tensor]
) -> tuple[Tensor, Tensor]:
    dq, dk, *dvs = grads
    dqkv, dgain = torch.empty_like(qkv), qkv.new_empty(dq.shape[:3], dtype=torch.float32)
    (q, k, _), (q_out, k_out, _) = split_qkv(qkv, len(gain)), split_qkv(dqkv, len(gain))
    for x, own_scales, tensors in (
        (q, scales[:, : len(gain)], (q_out, dq, gain, dgain, None, None)),
        (k, scales[:, len(gain) :], (k_out, dk, None, None, *dvs)),
    ):
        count, rows = x.shape[:3].numel(), rows_at_once(x.shape[3])
        launch(
            rope_gradient_kernel,
            math.ceil(count / rows),
            *(x, rope, own_scales, *tensors, count, rope.shape[1:-1].numel()),
            STRIDE=x.stride(1),
            HEADS=x.shape[2],
            NORMED=scales.shape[1],
            HALF=rope.shape[-1],
            WIDTH=x.shape[3],
            ROWS=rows,
        )
    return dqkv, dgain


class FusedQkv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, rope: Tensor, gain: Tensor
    ) -> tuple[Tensor, ...]:
        width = x.shape[2] // len(gain)
        gain = gain.where(gain.abs() > 1e-10, 1e-10)  # the backward pass divides by it
        qkv, scales = qkv_product(x.flatten(0, 1), weight, rope, gain, width)
        qkv = qkv.view(*x.shape[:2], -1, width)
        ctx.save_for_backward(x, weight, qkv, rope, gain, scales)
        return *split_qkv(qkv, len(gain)), split_qkv(qkv, len(gain))[2]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, qkv, rope, gain, scales = ctx.saved_tensors
        dqkv, dgain = rope_gradient(qkv, rope, gain, scales, [each.contiguous() for each in grads])
        dqkv, dgain = dqkv.view(-1, len(weight)), dgain.sum((0, 1)).to(gain.dtype)
        return (dqkv @ weight).view_as(x), dqkv.T @ x.flatten(0, 1), None, dgain


@plain_for_wrapped(ops.qk_norm_rope)
def fused_qk_norm_rope(x: Tensor, qkv: Linear, rope: Tensor, gain: Tensor) -> tuple[Tensor, ...]:
    return FusedQkv.apply(x.contiguous(), qkv.weight, rope.contiguous(), gain.contiguous())


# Exclusive self-attention (XSA) with the head gate, and the product after it. A head's width must
# be a power of 2, and each value head must serve a pair of heads.


def xsa_kernel(
    heads: "Any",
    v: "Any",
    gate: "Any",
    out: "Any",
    count: "Any",  # of rows. A row is one value head of one token, which two heads share.
    STRIDE: constexpr,
    KV_HEADS: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane, real = tl.arange(0, WIDTH)[None, :], row < count
    value = tl.load(v + row // KV_HEADS * STRIDE + row % KV_HEADS * WIDTH + lane, real, 0.0)
    value = value.to(tl.float32)
    unit = value / tl.maximum(tl.sqrt(tl.sum(value * value, 1, keep_dims=True)), 1e-12)
    for member in range(2):
        head = 2 * row + member
        y = tl.load(heads + head * WIDTH + lane, real, 0.0).to(tl.float32)
        opening = 1.0 if gate is None else tl.load(gate + head, real, 0.0).to(tl.float32)
        y -= tl.sum(y * unit, 1, keep_dims=True) * unit
        tl.store(out + head * WIDTH + lane, opening * y, real)


def xsa_gradient_kernel(
    x: "Any",  # the gradient of the product's output
    weight: "Any",
    heads: "Any",  # (tokens, heads x WIDTH). A tile of the product is one pair's.
    v: "Any",
    dheads: "Any",
    dv: "Any",
    gate: "Any",
    dgate: "Any",
    tokens: "Any",
    PRODUCT: constexpr,
    PROGRAMS: constexpr,
    INPUTS: constexpr,
    ACROSS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    UPCAST: constexpr,
    WIDTH: constexpr,
) -> None:
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, ROWS) * ACROSS, PROGRAMS, flatten=True):
        top, pair = tile // ACROSS * ROWS, tile % ACROSS
        total = PRODUCT(x, weight, top, pair * COLUMNS, INPUTS, True, UPCAST)
        grads = total.reshape(ROWS, 2, WIDTH).permute(0, 2, 1).split()
        value = v.load([top, pair * WIDTH]).to(tl.float32)
        inv_norm = 1 / tl.maximum(tl.sqrt(tl.sum(value * value, 1, keep_dims=True)), 1e-12)
        unit, dunit = value * inv_norm, tl.zeros((ROWS, WIDTH), tl.float32)
        token = top + tl.arange(0, ROWS)[:, None]
        for member in tl.static_range(2):
            corner, head = [top, (2 * pair + member) * WIDTH], 2 * (token * ACROSS + pair) + member
            g, y = grads[member], heads.load(corner).to(tl.float32)
            g_along = tl.sum(g * unit, 1, keep_dims=True)
            y_along = tl.sum(y * unit, 1, keep_dims=True)
            g, y = g - g_along * unit, y - y_along * unit
            if gate is not None:
                tl.store(dgate + head, tl.sum(g * y, 1, keep_dims=True), token < tokens)
                opening = tl.load(gate + head, token < tokens, 0.0).to(tl.float32)
                g, g_along = g * opening, g_along * opening
            dheads.store(corner, g.to(dheads.dtype))
            dunit -= y_along * g + g_along * y  # which is at right angles to the unit
        dv.store([top, pair * WIDTH], (dunit * inv_norm).to(dv.dtype))


@opaque
def xsa_forward(heads: Tensor, v: Tensor, gate: Tensor | None) -> Tensor:
    """v is (tokens, kv_heads x head_width), and may lie within qkv."""
    out, width = torch.empty_like(heads), heads.shape[3]
    assert heads.numel() == 2 * v.numel(), "it needs two heads for each value head"
    count, rows = v.numel() // width, rows_at_once(width)
    sizes = {"KV_HEADS": v.shape[1] // width, "WIDTH": width}
    given = heads, v, gate, out, count
    launch(xsa_kernel, math.ceil(count / rows), *given, STRIDE=v.stride(0), ROWS=rows, **sizes)
    return out


@opaque
def xsa_gradient(
    grad: Tensor, weight: Tensor, heads: Tensor, v: Tensor, gate: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    dheads, dv, dgate = (v.new_empty(shape) for shape in (heads.shape, v.shape, heads.shape[:3]))
    width = heads.shape[3]
    tiles = [Tiled(each.view(len(v), -1), TILE_ROWS, width) for each in (heads, v, dheads, dv)]
    given = *tiles, gate, dgate
    launch_product(xsa_gradient_kernel, grad, weight, True, Tiling(2 * width), *given, WIDTH=width)
    return dheads, dv, dgate


class FusedXsa(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, v: Tensor, gate: Tensor | None, weight: Tensor) -> Tensor:
        exclusive = xsa_forward(heads, v, gate).view(len(v), -1)
        ctx.save_for_backward(exclusive, weight, heads, v, gate)
        return exclusive @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        exclusive, weight, heads, v, gate = ctx.saved_tensors
        dheads, dv, dgate = xsa_gradient(grad.contiguous(), weight, heads, v, gate)
        return dheads, dv, None if gate is None else dgate, grad.T @ exclusive


@plain_for_wrapped(ops.xsa)
def fused_xsa(heads: Tensor, v: Tensor, gate: Tensor | None, out: Linear) -> Tensor:
    rows, gate = v.flatten(0, 1).flatten(1), None if gate is None else gate.contiguous()
    return FusedXsa.apply(heads.contiguous(), rows, gate, out.weight).unflatten(0, v.shape[:2])
