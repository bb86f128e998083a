"""What a pass through a layer takes from earlier passes: skips, and a share of the input."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from model.config import ModelConfig
from model.nn.weights import scalars


class Visit(NamedTuple):
    """One pass through a layer."""

    layer: int
    place: int  # among the passes that there are with recurrence
    repeat: bool


def route(config: ModelConfig, recurrent: bool) -> list[Visit]:
    first, end = [(i, False) for i in range(config.layers)], config.layers // 2 + 1
    whole = first[:end] + [(i, True) for i in config.repeated_layers()] + first[end:]
    visits = [Visit(i, place, repeat) for place, (i, repeat) in enumerate(whole)]
    return [visit for visit in visits if recurrent or not visit.repeat]


class Skips:
    """The first half's outputs are added to the second half's inputs, the latest first.

    One is made for each forward pass. It reads its weights from the network.
    """

    def __init__(self, network: Any, x0: Tensor, visits: list[Visit]) -> None:
        self.network, self.x0, self.visits = network, x0, visits
        self.kept: list[Tensor] = []
        self.for_values: Tensor | None = None  # what the next values read, if not the state

    @staticmethod
    def declare(config: ModelConfig) -> dict[str, nn.Parameter]:
        return {
            "mix": scalars(config.layers, 2, config.width, start=torch.tensor([[1.0], [0.0]])),
            "skip": scalars(config.layers // 2, config.width, start=1.0),
        }

    def enter(self, slot: int, x: Tensor) -> Tensor:
        """The state before pass number `slot`."""
        return self.blend(slot, self.join(slot, x))

    def join(self, slot: int, x: Tensor) -> Tensor:
        visit = self.visits[slot]
        row = visit.layer - len(self.network.skip)
        if row >= 0 and self.kept and not visit.repeat:
            return x + self.network.skip[row].to(x.dtype) * self.kept.pop()
        return x

    def blend(self, slot: int, x: Tensor) -> Tensor:
        mix = self.network.mix[self.visits[slot].layer].to(x.dtype)
        return mix[0] * x + mix[1] * self.x0

    def leave(self, slot: int, x: Tensor) -> Tensor:
        """The state after pass number `slot`."""
        if slot < len(self.network.skip):
            self.kept.append(x)
        return x


class GatedSkips(Skips):
    """The halves are those of the passes, repeats included, and a gate weighs each skip."""

    @staticmethod
    def declare(config: ModelConfig) -> dict[str, nn.Parameter]:
        shape = len(route(config, True)) // 2, config.width
        gated = {"skip": scalars(*shape, start=1.0), "skip_gate": scalars(*shape, start=0.0)}
        return Skips.declare(config) | gated

    def enter(self, slot: int, x: Tensor) -> Tensor:
        if slot < len(self.visits) // 2 or not self.kept:
            return self.blend(slot, x)
        # As one sum, so that no state between the skip and the blend is stored.
        mix = self.network.mix[self.visits[slot].layer]
        return self.join(slot, x, mix[0]) + mix[1].to(x.dtype) * self.x0

    def join(self, slot: int, x: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        row = slot - len(self.visits) // 2
        if row < 0 or not self.kept:
            return x
        gate = torch.sigmoid(self.network.skip_gate[row])
        own, skipped = scale * gate, scale * (1 - gate) * self.network.skip[row]
        return own.to(x.dtype) * x + skipped.to(x.dtype) * self.kept.pop()

    def leave(self, slot: int, x: Tensor) -> Tensor:
        if slot < len(self.visits) // 2:
            self.kept.append(x)
        return x
