"""Test-time training: low-rank adapters that each document trains on its own scored tokens."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from model.nn.network import Network, Sites
from model.nn.parts import Product

ADAM_BETAS = (0.9, 0.99)
# Large enough that a gradient of mere rounding noise moves nothing.
ADAM_EPSILON = 1e-4


def fixed_signs(inputs: int, rank: int, salt: int) -> Tensor:
    """(inputs, rank) of +1 and -1, from integer arithmetic that no library version changes."""
    z = np.arange(inputs * rank, dtype=np.uint64) + np.uint64(salt << 32)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        z = (z ^ (z >> np.uint64(29))) * np.uint64(multiplier)
    return torch.from_numpy(2.0 * (z >> np.uint64(63)) - 1).view(inputs, rank)


class Adapters:
    """Each adapted product gains x @ down @ up. `down` is fixed; each row learns its own `up`."""

    def __init__(self, network: Network, sites: Sites, rows: int, rank: int, rate: float) -> None:
        self.rate, self.steps = rate, 0
        self.sites = dict(sites)
        self.ups: list[Tensor] = []
        chosen = {each.product(name) for name, each in network.declared.items() if each.adapted}
        for key in sorted(key for key in sites if key[0] in chosen):
            plain = sites[key]
            assert isinstance(plain, Product)
            outputs, inputs = plain.weight.shape
            down = fixed_signs(inputs, rank, len(self.ups)).to(plain.weight) / inputs**0.5
            up = down.new_zeros(rows, rank, outputs, dtype=network.stored).requires_grad_()
            self.sites[key] = partial(self.adapted, plain, down, up)
            self.ups.append(up)
        self.means = [torch.zeros_like(up) for up in self.ups]
        self.squares = [torch.zeros_like(up) for up in self.ups]

    @staticmethod
    def adapted(plain: Callable[[Tensor], Tensor], down: Tensor, up: Tensor, x: Tensor) -> Tensor:
        # Rows are sorted so that documents which have ended are the last, and are left out.
        y, narrow = plain(x), (x @ down).flatten(1, -2)
        return torch.baddbmm(y.flatten(1, -2), narrow, up[: len(x)].to(x.dtype)).view_as(y)

    def learn(self, loss: Tensor, rows: int) -> None:
        """One Adam step of the first `rows` rows. No row's adapters affect another's loss."""
        found = torch.autograd.grad(loss, self.ups, materialize_grads=True)
        gradients = [gradient[:rows] for gradient in found]
        ups, means, squares = (
            [each.detach()[:rows] for each in kind] for kind in (self.ups, self.means, self.squares)
        )
        self.steps += 1
        first, second = ((1 - beta) / (1 - beta**self.steps) for beta in ADAM_BETAS)
        torch._foreach_lerp_(means, gradients, first)
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), second)
        spreads = torch._foreach_sqrt(squares)
        torch._foreach_add_(spreads, ADAM_EPSILON)
        torch._foreach_addcdiv_(ups, means, spreads, -self.rate)
