"""What differs between devices: number format, kernels and compiler."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bese.errors import first_line
from model.nn.parts import mlp, remove_own_value, sdpa_attention, split_heads
from model.nn.segments import DENSE_SEGMENTS, FLEX_SEGMENTS, SegmentKernel

# q is (batch, time, heads, head_width); k and v have kv_heads. The result is shaped like q.
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def flash_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flash_attn_interface import flash_attn_func

    return flash_attn_func(q, k, v, causal=True)


@dataclass(frozen=True)
class Kernels:
    """The defaults are the plain twins, which run anywhere."""

    dtype: torch.dtype = torch.float32
    attention: Attention = sdpa_attention
    segment_attention: SegmentKernel = DENSE_SEGMENTS
    split_heads: Callable[..., tuple[Tensor, ...]] = split_heads
    remove_own_value: Callable[..., Tensor] = remove_own_value
    mlp: Callable[..., Tensor] = mlp


def load_flash_attention(device: torch.device, head_width: int) -> Attention:
    """FlashAttention 3, once it has traced in one graph and agreed with SDPA on `device`.

    A build may be for another GPU, lack a head width, or be too old for torch.compile.
    """
    q, k, v = (
        torch.randn(2, 128, heads, head_width, dtype=torch.bfloat16, device=device)
        for heads in (4, 2, 2)
    )
    traced = torch.compile(flash_attention, backend="aot_eager", fullgraph=True, dynamic=False)
    with torch.enable_grad():
        output = traced(q.requires_grad_(), k, v)
        output.sum().backward()
    torch.testing.assert_close(output, sdpa_attention(q, k, v), atol=0.05, rtol=0.05)
    return flash_attention


def number_format(device: torch.device) -> torch.dtype:
    """bf16 on GPUs that have it. fp32 on a CPU, where bf16 products can be far slower."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return torch.float32
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.bfloat16


@cache
def choose_kernels(device: torch.device, head_width: int) -> Kernels:
    """For using a model file. Training holds a contest instead."""
    if number_format(device) == torch.float32:
        return Kernels()
    try:
        attention = load_flash_attention(device, head_width)
    except Exception:
        attention = sdpa_attention
    flex_works = head_width >= 16 and not compiler_problem(device)
    return Kernels(torch.bfloat16, attention, FLEX_SEGMENTS if flex_works else DENSE_SEGMENTS)


def compile_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """One graph for fixed shapes: a graph break is an error, not a silent slowdown."""
    # On a CPU, tanh by way of exp makes the capped softmax about twice as fast.
    options: dict[str, Any] = {"cpp.use_decompose_tanh": True}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


@cache
def compiler_problem(device: torch.device) -> str | None:
    """Why torch.compile cannot build code on this machine, or None if it can."""
    try:
        compile_graph(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:
        return first_line(error)
    return None
