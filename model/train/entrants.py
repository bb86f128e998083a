"""The kernels that compete for each part of the network, and the work that they are given."""

import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from model.config import Config
from model.nn.fused.heads import fused_split_heads
from model.nn.fused.mlp import TILINGS, fused_mlp
from model.nn.fused.own_value import fused_own_value
from model.nn.kernels import Kernels, flash_attention, number_format
from model.nn.parts import Product, qkv_parts
from model.nn.segments import FLASH_SEGMENTS, FLEX_SEGMENTS, segment_positions
from model.train.contest import Contest, hold_contest
from model.train.passes import BatchShare
from model.world import World

TWIN_NAMES = {"attention": "SDPA", "segment_attention": "SDPA with a mask"}


def rival_kernels(world: World) -> dict[str, dict[str, Any]]:
    """By their field of `Kernels`, then by name."""
    if number_format(world.device) == torch.float32:
        return {}
    attention: dict[str, dict[str, Any]] = {
        "attention": {"FlashAttention 3": flash_attention},
        "segment_attention": {
            "flex attention": FLEX_SEGMENTS,
            "FlashAttention 3, variable length": FLASH_SEGMENTS,
        },
    }
    if os.environ.get("BESE_NO_TRITON"):
        return attention
    return attention | {
        "split_heads": {"Triton": fused_split_heads},
        "remove_own_value": {"Triton": fused_own_value},
        "mlp": {f"Triton {each.columns}": partial(fused_mlp, each) for each in TILINGS},
    }


class Trials:
    """A method for each field of `Kernels`: its work in one pass of training, on random values."""

    def __init__(self, config: Config, world: World) -> None:
        self.model, self.world = config.model, world
        self.shape, self.row = BatchShare(config, world).shape, config.row_windows
        self.segmented = config.segmented
        self.random = torch.Generator(world.device).manual_seed(0)
        self.head_counts = [self.model.heads, self.model.kv_heads, self.model.kv_heads]

    def drawn(self, *shape: int, spread: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.random, device=self.world.device)
        return (spread * values).to(number_format(self.world.device))

    def heads(self, count: int) -> Tensor:
        return self.drawn(*self.shape, count, self.model.head_width)

    def attending(self) -> list[Tensor]:
        """q, k, and the product within which v lies, as it does in a step."""
        return [self.heads(count) for count in (*self.head_counts[:2], sum(self.head_counts))]

    def attention(self, entrants: dict[str, Any]) -> Contest:
        def call(kernel: Any, q: Tensor, k: Tensor, qkv: Tensor) -> Tensor:
            return kernel(q, k, qkv_parts(qkv, q.shape[2])[2])

        return Contest(entrants, call, self.attending())

    def segment_attention(self, entrants: dict[str, Any]) -> Contest:
        draws = torch.rand(self.shape, generator=torch.Generator().manual_seed(0))
        positions = segment_positions(draws < 2 / self.model.seq_len, self.row)  # as on the web

        def call(kernel: Any, layout: Any, q: Tensor, k: Tensor, qkv: Tensor) -> Tensor:
            return kernel.attend(layout, q, k, qkv_parts(qkv, q.shape[2])[2])

        def layout(kernel: Any) -> tuple[Any]:
            return (kernel.lay_out(positions, self.row > 1, self.world.send),)

        return Contest(entrants, call, self.attending(), layout)

    def split_heads(self, entrants: dict[str, Any]) -> Contest:
        places = self.shape if self.segmented else self.shape[1:]
        angles = self.drawn(*places, 1, self.model.rope_dims // 2)
        rope = torch.stack([angles.cos(), angles.sin()])
        inputs = [self.heads(sum(self.head_counts)), self.drawn(self.model.heads)]
        return Contest(entrants, lambda kernel, qkv, gain: kernel(qkv, rope.to(qkv), gain), inputs)

    def remove_own_value(self, entrants: dict[str, Any]) -> Contest:
        def call(kernel: Any, heads: Tensor, qkv: Tensor, gate: Tensor | None = None) -> Tensor:
            return kernel(heads, qkv_parts(qkv, heads.shape[2])[2], gate)

        gates = [self.drawn(*self.shape, self.model.heads)] * self.model.head_gate
        return Contest(entrants, call, [*self.attending()[::2], *gates])

    def mlp(self, entrants: dict[str, Any]) -> Contest:
        width, units, config = self.model.width, self.model.mlp_width, self.model
        weights = [
            self.drawn(*shape, spread=width**-0.5) for shape in [(units, width), (width, units)]
        ]
        return Contest(
            entrants,
            lambda kernel, x, up, down: kernel(x, Product(up), Product(down), config),
            [self.drawn(*self.shape, width), *weights],
        )


@dataclass(frozen=True)
class Selection:
    kernels: Kernels
    attention: str  # the name of the kernel that training steps run
    report: list[str]  # log lines

    @property
    def for_scoring(self) -> Kernels:
        """No score depends on a kernel of our own."""
        chosen = self.kernels
        return Kernels(chosen.dtype, chosen.attention, chosen.segment_attention)


def select_kernels(config: Config, world: World, compiled: bool) -> Selection:
    """The fastest sound kernel for each part that the network has. All ranks must call it."""
    model, kernels = config.model, Kernels(number_format(world.device))
    unused = {
        "segment_attention": not config.segmented,
        "attention": model.documents_apart and not config.eval.by_document,
        "remove_own_value": not model.own_value_layers,
        "mlp": model.activation != "leaky_relu_squared",  # the only one that has kernels
    }
    trials, names, report = Trials(config, world), dict(TWIN_NAMES), []
    for part, rivals in rival_kernels(world).items():
        if unused.get(part):
            continue
        entrants = {names.get(part, "plain"): getattr(kernels, part), **rivals}
        names[part], showings = hold_contest(part, getattr(trials, part)(entrants), world, compiled)
        kernels = replace(kernels, **{part: entrants[names[part]]})
        results = [f"{n} {o.fault or f'{1000 * o.seconds:.3f} ms'}" for n, o in showings.items()]
        report.append(f"kernel {part}: {names[part]} | {' | '.join(results)}")
    if world.on_gpu:
        torch.cuda.empty_cache()
    attention = names["segment_attention" if config.segmented else "attention"]
    return Selection(kernels, attention, report)
