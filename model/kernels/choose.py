"""What a device is good at: its number format, its matrix products, and its kernels for scoring.

No choice here rests on a timing, so a seed repeats on one machine.
"""

import platform
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from model.kernels.attention import FLEX_SEGMENTS, flash_attention
from model.kernels.compiler import compiler_problem
from model.nn.ops import MASKED_SEGMENTS, Kernels, masked_attention, sdpa_attention
from model.world import World, cpu_name

IMAGES = 16  # torch gives a 1x1 convolution to oneDNN from this batch size on
VOLTA, AMPERE, HOPPER = (7, 0), (8, 0), (9, 0)  # the first with fp16 tensor cores, bf16, and TMA
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def onednn_is_wide() -> bool:
    """Whether oneDNN may use AVX-512, or Arm's bf16. ONEDNN_MAX_CPU_ISA can forbid that."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_bf16() -> bool:
    """Of the CPU. Without the instructions, bf16 products are 10 to 500 times as slow as fp32's."""
    on_arm = platform.machine() == "aarch64"
    return onednn_is_wide() and (on_arm or torch.cpu._is_avx512_bf16_supported())


def capability(device: torch.device) -> tuple[int, int]:
    """A GPU's architecture, such as (7, 5) for a T4. A CPU has (0, 0)."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def fastest_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "bf16" if has_bf16() else "fp32"
    found = capability(device)
    return "bf16" if found >= AMPERE else "fp16" if found >= VOLTA else "fp32"


def mkl_is_narrow() -> bool:
    """MKL, which makes torch's fp32 products, uses AVX-512 only on Intel's processors."""
    return "AMD" in cpu_name() and onednn_is_wide()


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` as a 1x1 convolution, which torch runs in oneDNN both forward and backward."""
    rows = x.numel() // x.shape[-1]
    if x.shape[-2] < IMAGES or rows % IMAGES:  # a few rows are not worth it
        return F.linear(x, weight)
    images = x.reshape(IMAGES, 1, rows // IMAGES, -1).permute(0, 3, 1, 2)  # channels last
    return F.conv2d(images, weight[:, :, None, None]).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


def through_fp32(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """fp16 as tensor cores do it, summed in fp32 and rounded. A CPU's own is far slower."""

    def rounded(*given: object) -> Tensor:
        return product(*(x.float() if isinstance(x, Tensor) else x for x in given)).half()

    return rounded


def plain_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    """The references, with products through the faster library."""
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # so that SDPA takes its flash kernel
    elif dtype == torch.float16:
        masked = MASKED_SEGMENTS._replace(attend=through_fp32(masked_attention))
        attention = through_fp32(sdpa_attention), masked, masked.attend
        return Kernels(dtype, *attention, linear=through_fp32(F.linear))
    narrow = device.type == "cpu" and dtype == torch.float32 and mkl_is_narrow()
    return Kernels(dtype, linear=onednn_linear if narrow else F.linear)


def load_flash_attention(device: torch.device, head_width: int) -> Callable[..., Tensor]:
    """FlashAttention 3, once it has traced in one graph and agreed with SDPA on `device`.

    A build may lack a head width, or be too old for torch.compile.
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


@cache
def choose_kernels(device: torch.device, head_width: int) -> Kernels:
    """For using a model file.

    A CPU scores in fp32, as bf16 can move a score by over 1e-4. So does a GPU without bf16, since
    a model that was trained elsewhere may overflow fp16.
    """
    if capability(device) < AMPERE:
        return plain_kernels(device, torch.float32)
    kernels = plain_kernels(device, torch.bfloat16)
    if capability(device) == HOPPER:  # on other GPUs, FlashAttention 3 may end the process
        with suppress(Exception):  # most often, it is not installed
            kernels = replace(kernels, attention=load_flash_attention(device, head_width))
    flex_works = head_width >= 16 and not compiler_problem(device)
    return replace(kernels, segment_attention=FLEX_SEGMENTS if flex_works else MASKED_SEGMENTS)


def product_rate(world: World, kernels: Kernels) -> float:
    """FLOP a second that all ranks reach together on large products. All must call it."""
    size, times = 8192 if world.on_gpu else 512, []
    square = torch.randn(size, size, device=world.device, dtype=kernels.dtype)
    for _ in range(8):
        world.synchronize()
        began = time.perf_counter()
        kernels.linear(square, square)
        world.synchronize()
        times.append(time.perf_counter() - began)
    return sum(world.gather(2 * size**3 / max(min(times), 1e-9)))


def matrix_rate(world: World) -> float:
    """The same in the ranks' fastest way. The log gives a step's speed as a share of this."""
    return product_rate(world, plain_kernels(world.device, DTYPES[fastest_precision(world.device)]))
