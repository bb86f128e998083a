"""What our Triton kernels share. They are for training on a GPU: see fused_heads and fused_mlp.

Each fuses one function of model/nn/ops.py, and has three layers: the kernels; the torch operators
that launch them; and an autograd function. Work that follows a matrix product is done on the tile
that the product leaves in the registers, which saves writing it and reading it again.

This module loads without Triton, so a kernel is an ordinary function until its first launch. Triton
evaluates a kernel's annotations and refuses foreign names, so all but `constexpr` are quoted. It
builds a kernel for each pattern of arguments that are None, so `is None` costs nothing in one.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from model.nn.ops import Linear

tl: Any
try:
    tl = import_module("triton.language")
except Exception:  # `launch` meets the error again, where the autotuner can report it
    tl = None
constexpr: Any = getattr(tl, "constexpr", None)

TILE_ROWS, TILE_DEPTH = 128, 64  # of a product


class Tiled(NamedTuple):
    """A matrix that a kernel reads or writes a tile at a time. Tiles may overhang its edges."""

    matrix: Tensor
    rows: int
    columns: int


@cache
def jitted(kernel: Callable[..., None]) -> Any:
    return import_module("triton").jit(kernel)


def launch(kernel: Callable[..., None], programs: int, *arguments: Any, **constants: Any) -> None:
    first = arguments[0].matrix if isinstance(arguments[0], Tiled) else arguments[0]
    if isinstance(first, FakeTensor) or first.is_meta:  # only shapes are asked for
        return
    describe = import_module("triton.tools.tensor_descriptor").TensorDescriptor.from_tensor
    given = [describe(a.matrix, [*a[1:]]) if isinstance(a, Tiled) else a for a in arguments]
    constants = {name: jitted(each) if callable(each) else each for name, each in constants.items()}
    jitted(kernel)[programs,](*given, **constants)


def opaque(function: Callable[..., Any]) -> Any:
    """An operator that the compiler calls and cannot alter: a step runs what was checked."""
    operator = torch.library.custom_op(f"bese::{function.__name__}", function, mutates_args=())
    operator.register_fake(function)
    return operator


def tile_product(
    x: "Any",  # (tokens, INPUTS)
    weight: "Any",  # (outputs, INPUTS), or in a backward pass (INPUTS, outputs)
    top: "Any",
    left: "Any",
    INPUTS: constexpr,
    BACKWARD: constexpr,
    UPCAST: constexpr,
) -> "Any":
    rows: tl.constexpr = x.block_shape[0]
    deep: tl.constexpr = x.block_shape[1]
    columns: tl.constexpr = weight.block_shape[1 if BACKWARD else 0]
    total = tl.zeros((rows, columns), tl.float32)
    for depth in range(0, INPUTS, deep):
        a = x.load([top, depth])
        b = weight.load([depth, left]) if BACKWARD else weight.load([left, depth]).T
        if UPCAST:
            a, b = a.to(tl.float32), b.to(tl.float32)
        total = tl.dot(a, b, total)
    return total


class Tiling(NamedTuple):
    columns: int
    warps: int = 8
    per_processor: int = 1  # programs; with two, one multiplies while the other finishes its tile


def launch_product(
    kernel: Callable[..., None],
    x: Tensor,
    weight: Tensor,
    backward: bool,
    tiling: Tiling,
    *arguments: Any,
    **constants: Any,
) -> None:
    """The kernel is persistent: each program stays on its processor, and takes tile after tile."""
    columns, outputs = tiling.columns, weight.shape[backward]
    device = torch.cuda.get_device_properties(x.device) if x.is_cuda else None
    processors = device.multi_processor_count if device else 1
    across = math.ceil(outputs / columns)
    programs = min(math.ceil(len(x) / TILE_ROWS) * across, processors * tiling.per_processor)
    launch(
        kernel,
        programs,
        Tiled(x, TILE_ROWS, TILE_DEPTH),
        Tiled(weight, TILE_DEPTH, columns) if backward else Tiled(weight, columns, TILE_DEPTH),
        *(*arguments, len(x)),
        PRODUCT=tile_product,
        PROGRAMS=programs,
        INPUTS=x.shape[1],
        ACROSS=across,
        ROWS=TILE_ROWS,
        COLUMNS=columns,
        UPCAST=x.is_cpu,  # Triton's interpreter cannot multiply bf16
        num_warps=tiling.warps,
        num_stages=2 if backward and tiling.per_processor > 1 else 3,  # to fit shared memory
        **constants,
    )


def plain_for_wrapped(reference: Callable[..., Any]) -> Callable[..., Any]:
    """A fused kernel takes the matrices themselves, so a site that is wrapped needs `reference`."""

    def decorate(fused: Callable[..., Any]) -> Callable[..., Any]:
        def call(*given: Any, **options: Any) -> Any:
            if all(isinstance(each, Linear) for each in given if callable(each)):
                return fused(*given, **options)
            return reference(*given)

        return call

    return decorate
