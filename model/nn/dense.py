"""`model.skips = "dense"`, which no shipped config uses, and stored models may.

These are dynamic dense connections, after MUDDFormer (Xiao et al., 2025). They replace the skips
and the blend with x0. At a *junction*, each token weighs earlier states by a small network:

    x += scale * rms_norm(sum of w[j] source[j])        w = W2 gelu(W1 rms_norm(x)) + bias

Passes are numbered as with recurrence. Before it begins, the repeats' junctions and sources are
left out, so every weight that has been trained keeps its meaning at the switch.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from model.config import ModelConfig
from model.nn.context import Context
from model.nn.gpt import GPT, merged
from model.nn.network import Sites
from model.nn.ops import Site, rms_norm
from model.nn.residual import route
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


class DenseConnections(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.junctions = junctions(config)
        # How many rows of each of the four weights are each junction's.
        sizes = [(len(each.sources), each.ways) for each in self.junctions.values()]
        self.rows = [*zip(*((n, ways * n * n, ways * n, ways) for n, ways in sizes), strict=True)]
        inner, outer, biases, mixtures = map(sum, self.rows)
        self.dense_in = projection(inner, config.width, start=normal(0.006), part="connections")
        self.dense_out = scalars(outer, start=normal(0.006))
        self.dense_bias = scalars(biases, start=0.0)
        self.dense_scale = scalars(mixtures, config.width, start=0.01)

    def forward(self, states: dict[int, Tensor], place: int) -> list[Tensor]:
        """The mixtures after the pass at `place`. `states` are the outputs so far, by place."""
        x = states[place]
        if place not in self.junctions:
            return [x]
        (sources, ways), number = self.junctions[place], [*self.junctions].index(place)
        weights = self.dense_in, self.dense_out, self.dense_bias, self.dense_scale
        inner, outer, bias, scale = (
            each.to(x.dtype).split(rows)[number]
            for each, rows in zip(weights, self.rows, strict=True)
        )
        shares = F.linear(F.gelu(F.linear(rms_norm(x), inner)), outer.view(-1, len(sources)), bias)
        shares = shares.unflatten(-1, (ways, -1))  # (batch, time, ways, sources)
        present = [(j, states[at]) for j, at in enumerate(sources) if at in states]
        mixtures = []
        for way in range(ways):
            terms = [shares[..., way, j, None] * state for j, state in present]
            mixtures.append(x + scale[way] * rms_norm(sum(terms[1:], terms[0])))
        return mixtures


class DenseGPT(GPT):
    def make_skips(self) -> nn.Module:
        return DenseConnections(self.config)

    def hidden(self, tokens: Tensor, context: Context, sites: Sites) -> Tensor:
        x0, usual = self.embed(tokens, context, sites)
        lanes, states, for_values = [x0], {INPUT: x0}, list[Tensor]()
        for layer, place, _, _ in route(self.config, self.recurrent):
            shared = usual
            if for_values:
                other = self.block.norm(for_values[0], layer)
                qkv = partial(self.with_values_of, other, sites["qkv", layer])
                shared = usual._replace(sites={**sites, ("qkv", layer): qkv})
            if layer < self.first_two_lanes:
                lanes = [self.block(merged(lanes), layer, shared)]
            else:
                lanes = self.two_lane_block(lanes[0], [lanes[0], lanes[-1]], layer, shared)
            states[place] = lanes[0]
            lanes[0], *for_values = self.skips(states, place)
            if self.copy_head and place == self.copy_head.place:
                lanes[0], found = self.copy_head(lanes[0], tokens, usual)
        return self.copy_head.finish(merged(lanes), found) if self.copy_head else merged(lanes)

    def with_values_of(self, other: Tensor, qkv: Site, x: Tensor) -> Tensor:
        """The queries and keys of x, and the values of `other`."""
        count = self.config.kv_heads * self.config.head_width
        return torch.cat([qkv(x)[..., :-count], qkv(other)[..., -count:]], -1)
