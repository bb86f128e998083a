"""Choosing the kernels for training, before the clock starts.

On a GPU, the candidates for each operation run beside its reference, forward and backward, at the
size of a training pass. One that fails or is wrong on any rank is out. Of the rest, all ranks take
the one whose slowest rank is fastest. A CPU has one set of candidates, which is checked and never
timed, so that a seed repeats. Either way, a kernel drops out once an edit makes its reference
compute something else.
"""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bese.errors import BeseError, first_line
from model.config import Config
from model.kernels.attention import FLASH_SEGMENTS, FLEX_SEGMENTS, flash_attention
from model.kernels.choose import AMPERE, HOPPER, capability, plain_kernels
from model.kernels.compiler import compile_graph, reason_of
from model.kernels.cpu import TILED_SEGMENTS, cpu_exp, cpu_soft_cap, paired_tiles, tiled_attention
from model.kernels.fused_heads import fused_qk_norm_rope, fused_xsa
from model.kernels.fused_mlp import TILINGS, fused_mlp
from model.nn import build_network
from model.nn.context import Context, Segments, segment_positions
from model.nn.network import random_network
from model.nn.ops import Kernels, Linear, split_qkv
from model.world import World

# How much further from fp32 than its reference a candidate may be: over a whole tensor, and in its
# worst row. A fixed tolerance would have to be wide for bf16, and would then let faults through.
WHOLE_SLACK, ROW_SLACK = 3, 6
NOISE = 1e-5  # any two orders of adding differ by this share
CPU_TOLERANCE = 1e-3  # of the logits, in fp32
TIMING_ROUNDS, TIMED_CALLS = 3, 8
HEAD_START_CYCLES = 50_000_000  # for which the GPU sleeps, while the host queues the timed calls
REFERENCE_NAMES = {"attention": "SDPA", "segment_attention": "SDPA with a mask"}

Outputs = list[Tensor]  # an operation's results, then the gradients of its inputs


@dataclass(frozen=True)
class Selection:
    kernels: Kernels
    attention: str  # the name of the kernel that training steps run
    report: list[str]  # log lines
    for_scoring: Kernels | None = None  # by default, those of `choose_kernels`


def select_kernels(
    config: Config, world: World, dtype: torch.dtype, compiled: bool, shape: tuple[int, int]
) -> Selection:
    """`shape` is (windows, seq_len) of the largest training pass. All ranks must call it."""
    kernels = plain_kernels(world.device, dtype)
    if not world.on_gpu and dtype != torch.float16:
        return select_for_cpu(config, kernels)
    if dtype == torch.bfloat16:
        return autotune(config, world, dtype, compiled, shape)
    return Selection(kernels, "SDPA", [])


@torch.no_grad()
def select_for_cpu(config: Config, plain: Kernels) -> Selection:
    """It checks a whole network's logits, and so also sees an edit to how a kernel is called."""
    fast = replace(plain, attention=tiled_attention, segment_attention=TILED_SEGMENTS)
    fast = replace(fast, tile_attention=paired_tiles, soft_cap=cpu_soft_cap, exp=cpu_exp)
    network, model = random_network(build_network, config.model, Kernels()), config.stepped
    tokens = torch.arange(model.seq_len)[None] ** 2 % model.vocab_size
    positions = segment_positions(tokens == model.bos_id)

    def logits(kernels: Kernels) -> Tensor:
        network.kernels = kernels
        segments = Segments(positions, kernels.segment_attention)
        return network(tokens, segments if config.segmented else Context())

    expected = logits(plain)
    try:
        error = ((logits(fast) - expected).norm() / expected.norm()).item()
        fault = f"wrong (off by {error:.2g})" if error > CPU_TOLERANCE else ""
    except Exception as error:
        fault = f"skipped ({reason_of(error)})"
    if fault:
        return Selection(plain, "SDPA", [f"kernel attention: SDPA | tiled {fault}"])
    return Selection(fast, "tiled", [])


def gpu_candidates(config: Config, gpus: set[tuple[int, int]]) -> dict[str, dict[str, Any]]:
    """For each field of `Kernels` that this run uses, its candidates by name.

    A kernel is offered only if it was written for the architectures of all `gpus`. One that is
    merely tried elsewhere may end the process, as FlashAttention 3 does on Blackwell.
    """
    model = config.model
    candidates: dict[str, dict[str, Any]] = {}
    if config.segmented and min(gpus) >= AMPERE:
        candidates["segment_attention"] = {"flex attention": FLEX_SEGMENTS}
    if gpus != {HOPPER}:
        return candidates
    if config.segmented:
        candidates["segment_attention"]["FlashAttention 3, variable length"] = FLASH_SEGMENTS
    if not model.documents_apart or config.eval.by_document:  # scoring by document needs no mask
        candidates["attention"] = {"FlashAttention 3": flash_attention}
    if os.environ.get("BESE_NO_TRITON"):
        return candidates
    candidates["qk_norm_rope"] = {"Triton": fused_qk_norm_rope}
    if model.own_value_layers:
        candidates["xsa"] = {"Triton": fused_xsa}
    if model.activation == "leaky_relu_squared":
        candidates["mlp"] = {f"Triton {t.columns}": partial(fused_mlp, tiling=t) for t in TILINGS}
    return candidates


def autotune(
    config: Config, world: World, dtype: torch.dtype, compiled: bool, shape: tuple[int, int]
) -> Selection:
    """The fastest sound kernel for each operation. It is the same on all ranks."""
    kernels, chosen, report = Kernels(dtype), dict(REFERENCE_NAMES), []
    workloads = Workloads(config, world, dtype, shape)
    gpus = set(world.gather(capability(world.device)))
    for op, candidates in gpu_candidates(config, gpus).items():
        entries = {REFERENCE_NAMES.get(op, "reference"): getattr(kernels, op), **candidates}
        by_rank = world.gather(benchmark(op, entries, getattr(workloads, op)(), world, compiled))
        worst = {name: max(results[name] for results in by_rank) for name in entries}
        chosen[op] = min(reversed(entries), key=worst.__getitem__)  # a tie goes to the later one
        kernels = replace(kernels, **{op: entries[chosen[op]]})
        results = [f"{n} {r.fault or f'{1000 * r.seconds:.3f} ms'}" for n, r in worst.items()]
        report.append(f"kernel {op}: {' | '.join([chosen[op], *results])}")
    if world.on_gpu:
        torch.cuda.empty_cache()
    attention = chosen["segment_attention" if config.segmented else "attention"]
    # No score depends on a Triton kernel of our own.
    for_scoring = Kernels(dtype, kernels.attention, kernels.segment_attention)
    return Selection(kernels, attention, report, for_scoring)


# The work that the kernels are given


@dataclass(frozen=True)
class Workload:
    """`call(kernel, *layout(kernel), *inputs)` is an operation's work in one layer of a pass."""

    call: Callable[..., Any]
    inputs: list[Tensor]
    layout: Callable[[Any], tuple[Any, ...]] = lambda kernel: ()  # made outside compiled code

    def bind(
        self, kernel: Any, draw: int, compiled: bool, fp32: bool = False
    ) -> Callable[[], Outputs]:
        """A forward and a backward pass, ready to be repeated. Each `draw` has other values."""
        call, layout = compile_graph(self.call) if compiled else self.call, self.layout(kernel)
        inputs = [each.flatten().roll(draw).view_as(each) for each in self.inputs]
        inputs = [(each.float() if fp32 else each).requires_grad_() for each in inputs]
        grads: list[Tensor] = []  # of the results: drawn in the first run, so as not to be timed

        def run() -> Outputs:
            results = call(kernel, *layout, *inputs)
            results = [results] if isinstance(results, Tensor) else [*results]
            if not grads:
                random = torch.Generator(results[0].device).manual_seed(1 + draw)
                for each in results:
                    grad = torch.randn(each.shape, generator=random, device=each.device)
                    grads.append(grad.to(self.inputs[0].dtype).to(each.dtype))
            gradients = torch.autograd.grad(results, inputs, grads)
            return [*(each.detach() for each in results), *gradients]

        return run


class Workloads:
    """A method for each field of `Kernels` that has candidates. The values are random."""

    def __init__(
        self, config: Config, world: World, dtype: torch.dtype, shape: tuple[int, int]
    ) -> None:
        self.config, self.model, self.world = config, config.stepped, world
        self.dtype, self.shape = dtype, shape
        self.random = torch.Generator(world.device).manual_seed(0)

    def randn(self, *shape: int, spread: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.random, device=self.world.device)
        return (spread * values).to(self.dtype)

    def matrix(self, *shape: int) -> Tensor:
        return self.randn(*shape, spread=self.model.width**-0.5)

    def heads(self, count: int) -> Tensor:
        return self.randn(*self.shape, count, self.model.head_width)

    def qkv(self) -> Tensor:
        """Kernels get v as a slice of this, as they do in a step."""
        return self.heads(self.model.heads + 2 * self.model.kv_heads)

    def attention(self) -> Workload:
        def call(kernel: Any, q: Tensor, k: Tensor, qkv: Tensor) -> Tensor:
            return kernel(q, k, split_qkv(qkv, q.shape[2])[2])

        q, k = self.heads(self.model.heads), self.heads(self.model.kv_heads)
        return Workload(call, [q, k, self.qkv()])

    def segment_attention(self) -> Workload:
        draws = torch.rand(self.shape, generator=torch.Generator().manual_seed(0))
        row = self.config.row_windows
        positions = segment_positions(draws < 2 / self.model.seq_len, row)  # as on the web

        def call(kernel: Any, layout: Any, q: Tensor, k: Tensor, qkv: Tensor) -> Tensor:
            return kernel.attend(layout, q, k, split_qkv(qkv, q.shape[2])[2])

        def layout(kernel: Any) -> tuple[Any]:
            return (kernel.lay_out(positions, row > 1, self.world.send),)

        return Workload(call, self.attention().inputs, layout)

    def qk_norm_rope(self) -> Workload:
        places = self.shape if self.config.segmented else self.shape[1:]
        angles = self.randn(*places, 1, self.model.rope_dims // 2)
        rope = torch.stack([angles.cos(), angles.sin()])
        outputs = (self.model.heads + 2 * self.model.kv_heads) * self.model.head_width
        x, gain = self.randn(*self.shape, self.model.width), self.randn(self.model.heads)

        def call(kernel: Any, x: Tensor, weight: Tensor, gain: Tensor) -> tuple[Tensor, ...]:
            return kernel(x, Linear(weight), rope.to(x), gain)

        return Workload(call, [x, self.matrix(outputs, self.model.width), gain])

    def xsa(self) -> Workload:
        def call(kernel: Any, y: Tensor, qkv: Tensor, wo: Tensor, gate: Any = None) -> Tensor:
            return kernel(y, split_qkv(qkv, y.shape[2])[2], gate, Linear(wo))

        gates = [self.randn(*self.shape, self.model.heads)] if self.model.head_gate else []
        wo = self.matrix(self.model.width, self.model.width)
        return Workload(call, [self.heads(self.model.heads), self.qkv(), wo, *gates])

    def mlp(self) -> Workload:
        config, width, units = self.model, self.model.width, self.model.mlp_width

        def call(kernel: Any, x: Tensor, up: Tensor, down: Tensor) -> Tensor:
            return kernel(x, Linear(up), Linear(down), config)

        weights = [self.matrix(units, width), self.matrix(width, units)]
        return Workload(call, [self.randn(*self.shape, width), *weights])


# Checking and timing


class Result(NamedTuple):
    """Of one kernel. As tuples compare, less is better, and any fault is worse than any time."""

    fault: str = ""
    seconds: float = 0.0


def benchmark(
    op: str, entries: dict[str, Any], workload: Workload, world: World, compiled: bool
) -> dict[str, Result]:
    """On this rank's device. `entries` has the reference, and then the candidates."""
    (reference_name, reference), *candidates = entries.items()
    runs, faulty = {reference_name: workload.bind(reference, 0, compiled)}, {}
    runs[reference_name]()  # the first run compiles
    for draw, (name, kernel) in enumerate(candidates, 1):
        if world.rank == 0:  # one that hangs the GPU can give no other sign
            print(f"trying {name} for {op}", file=sys.stderr, flush=True)
        try:
            # It goes first on values of its own, so no memory can hold its answer by chance.
            run = workload.bind(kernel, draw, compiled)
            found, usual = [run(), run()], workload.bind(reference, draw, compiled)()
            fault = fault_of(found, usual, workload.bind(reference, draw, False, fp32=True)())
        except Exception as error:
            fault = f"skipped ({reason_of(error)})"
            require_live_device(world, f"{name} for {op}")
        if fault:
            faulty[name] = Result(fault)
        else:
            runs[name] = run
    # They take turns, so that all meet the same clock rate.
    rounds = [{n: seconds_a_call(r, world) for n, r in runs.items()} for _ in range(TIMING_ROUNDS)]
    return faulty | {name: Result(seconds=min(times[name] for times in rounds)) for name in runs}


def fault_of(found: list[Outputs], reference: Outputs, exact: Outputs) -> str:
    """Of some runs of a candidate. Empty if all are about as near to `exact` as the reference."""
    usual = relative_errors(reference, exact)
    errors = torch.stack([relative_errors(each, exact) for each in found]).amax(0)
    wrong = ~(errors <= usual * torch.tensor([WHOLE_SLACK, ROW_SLACK]) + NOISE)  # NaN is wrong too
    if not wrong.any():
        return ""
    return f"wrong (off by {errors[wrong][0]:.2g}, the reference by {usual[wrong][0]:.2g})"


def relative_errors(found: Outputs, exact: Outputs) -> Tensor:
    """(tensors, 2): of each, over the whole and in its worst row."""
    rows = []
    for each, truth in zip(found, exact, strict=True):
        assert each.shape == truth.shape, f"it gives {[*each.shape]} for {[*truth.shape]}"
        errors, sizes = (t.norm(dim=-1) for t in (each.float() - truth, truth))
        worst = (errors / (sizes + sizes.mean() + 1e-30)).max()
        rows.append(torch.stack([errors.norm() / (sizes.norm() + 1e-30), worst]))
    return torch.stack(rows).cpu()


def require_live_device(world: World, suspect: str) -> None:
    """After an illegal access, CUDA fails every later call, so the kernel cannot be skipped."""
    try:
        world.synchronize()
    except RuntimeError as error:
        raise BeseError(
            f"the kernel {suspect} has faulted the GPU ({first_line(error)}). Set BESE_NO_TRITON=1 "
            "to leave out our Triton kernels, or uninstall FlashAttention 3 if it is that."
        ) from error


def seconds_a_call(run: Callable[[], object], world: World) -> float:
    """On a GPU, of the device alone: in a step, the host is far ahead of it."""
    if not world.on_gpu:
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    for _ in range(TIMED_CALLS):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / TIMED_CALLS
