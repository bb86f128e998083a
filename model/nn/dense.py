"""Dynamic dense connections: each token chooses its own mixture of the earlier states.

Mixtures and their sources are named by their places with recurrence. Before it begins, the
repeats' are left out, so every weight that has been trained keeps its meaning at the switch.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from model.config import ModelConfig
from model.nn.parts import rms
from model.nn.skips import Skips, Visit, route
from model.nn.weights import normal, projection, scalars

INPUT = -1  # the place of x0


class Junction(NamedTuple):
    sources: list[int]  # places
    ways: int  # mixtures: one for the state, and perhaps one for the next pass's values


def junctions(config: ModelConfig) -> dict[int, Junction]:
    """By the place of the pass that each follows: every second pass from 2, and the last two.

    Of the former, every other one sees only x0 and the state.
    """
    passes = len(route(config, True))
    places = [*range(2, passes - 3, 2), *range(max(0, passes - 2), passes)]
    return {
        place: Junction([INPUT, place], 1)
        if place % 4 == 2 and place < passes - 2
        else Junction([*range(INPUT, place + 1)], 1 + (place in places[-3:-1]))
        for place in places
    }


def shares_of(config: ModelConfig) -> dict[str, list[int]]:
    """How many rows of each weight are each junction's."""
    sizes = [(len(each.sources), each.ways) for each in junctions(config).values()]
    return {
        "dense_in": [sources for sources, _ in sizes],
        "dense_out": [ways * sources * sources for sources, ways in sizes],
        "dense_bias": [ways * sources for sources, ways in sizes],
        "dense_scale": [ways for _, ways in sizes],
    }


class DenseConnections(Skips):
    """They take the place of the skips and of the blend with x0."""

    def __init__(self, network: Any, x0: Tensor, visits: list[Visit]) -> None:
        super().__init__(network, x0, visits)
        self.states, self.junctions = {INPUT: x0}, junctions(network.config)
        self.weights = [
            getattr(network, name).to(x0.dtype).split(rows)
            for name, rows in shares_of(network.config).items()
        ]

    @staticmethod
    def declare(config: ModelConfig) -> dict[str, nn.Parameter]:
        inner, outer, biases, mixtures = map(sum, shares_of(config).values())
        return {
            "dense_in": projection(inner, config.width, start=normal(0.006), part="connections"),
            "dense_out": scalars(outer, start=normal(0.006)),
            "dense_bias": scalars(biases, start=0.0),
            "dense_scale": scalars(mixtures, config.width, start=0.01),
        }

    def join(self, slot: int, x: Tensor) -> Tensor:
        return x

    def blend(self, slot: int, x: Tensor) -> Tensor:
        return x

    def leave(self, slot: int, x: Tensor) -> Tensor:
        place = self.visits[slot].place
        self.states[place], self.for_values = x, None
        if place not in self.junctions:
            return x
        sources, ways = self.junctions[place]
        inner, outer, bias, scale = (each[[*self.junctions].index(place)] for each in self.weights)
        shares = linear(gelu(linear(rms(x), inner)), outer.view(-1, len(sources)), bias)
        shares = shares.unflatten(-1, (ways, -1))  # (batch, time, ways, sources)
        present = [(j, self.states[at]) for j, at in enumerate(sources) if at in self.states]
        results = []
        for way in range(ways):
            terms = [shares[..., way, j, None] * state for j, state in present]
            results.append(x + scale[way] * rms(sum(terms[1:], terms[0])))
        self.for_values = results[1] if ways > 1 else None
        return results[0]
