"""The transformer. One forward pass serves training, scoring, adapting and sampling."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from model.config import ModelConfig
from model.nn.cache import KeyValueCache
from model.nn.dense import DenseConnections
from model.nn.inputs import SMALL_TABLES, embed_tokens, input_weights
from model.nn.kernels import Attention, Kernels
from model.nn.network import Network, Sites, declarations
from model.nn.parts import ACTIVATIONS, GATE_INPUTS, Product, last_outputs, mlp, rms
from model.nn.segments import Segments
from model.nn.skips import GatedSkips, Skips, route
from model.nn.weights import Role, matrix, normal, projection, scalars, table

SKIPS = {"added": Skips, "gated": GatedSkips, "dense": DenseConnections}  # of `model.skips`
Branch = Callable[[Tensor], Tensor]  # from the normalised state to what is added to it


class GPT(Network):
    rope: Tensor

    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__(config, kernels)
        config.require(config.activation in ACTIVATIONS, "activation", " or ".join(ACTIVATIONS))
        config.require(config.skips in SKIPS, "skips", " or ".join(SKIPS))
        layers, width, kv_width = config.layers, config.width, config.kv_heads * config.head_width
        self.first_value_layer = max(0, layers - config.value_layers)
        self.first_parallel_layer = max(0, layers - config.parallel_layers)

        vocab = config.vocab_size
        self.embed = table(vocab, width, normal(0.005), "embedding", site="head", adapted=True)
        self.register_all(input_weights(config))
        if config.value_layers:
            self.value_embed = table(vocab, config.value_width, normal(0.01), SMALL_TABLES)
            self.value_proj = projection(kv_width, config.value_width, part=SMALL_TABLES)
            self.value_scale = scalars(start=0.1)
            self.value_layer_scale = scalars(layers - self.first_value_layer, start=1.0)
        # Each holds a matrix for every layer, so that Muon and export work in batches.
        self.wq = matrix(layers, width, width, part="attention", site="qkv", adapted=True)
        self.wk = matrix(layers, kv_width, width, part="attention", site="qkv")
        self.wv = matrix(layers, kv_width, width, part="attention", site="qkv")
        closing = partial(matrix, layers, width, start=0.0)  # of a branch
        self.wo = closing(width, part="attention", scale="attn_scale", bypass="qkv")
        units = config.mlp_width
        self.w_up = matrix(layers, units, width, part="MLP", adapted=True)
        if config.activation == "swiglu":
            self.w_swish = matrix(layers, units, width, part="MLP", site="w_up")
        self.w_down = closing(units, part="MLP", scale="mlp_scale", bypass="w_up")
        self.q_gain = scalars(layers, config.heads, start=config.q_gain)
        if config.head_gate:
            self.head_gate = scalars(layers, config.heads, min(GATE_INPUTS, width), start=0.0)
        self.attn_scale = scalars(layers, width, start=1.0)
        self.mlp_scale = scalars(layers, width, start=1.0)
        self.register_all(SKIPS[config.skips].declare(config))
        if config.two_lanes and config.parallel_layers:
            shares = torch.tensor([1.1, 1.0, 1.0])  # of the lane itself, attention and the MLP
            self.lanes = scalars(layers - self.first_parallel_layer, 2, 3, start=shares)

        rope = torch.empty(2, config.seq_len, 1, config.rope_dims // 2)
        if not rope.is_meta:
            pairs = torch.arange(0, config.rope_dims, 2).double() / config.rope_dims
            angles = torch.outer(torch.arange(config.seq_len), config.rope_base**-pairs)
            rope = torch.stack([angles.cos(), angles.sin()]).unsqueeze(2)
        self.register_buffer("rope", rope.to(self.dtype), persistent=False)

    def forward(
        self,
        tokens: Tensor,
        recurrent: bool,
        last: int | None = None,
        sites: Sites | None = None,
        cache: KeyValueCache | None = None,
        one_document: bool = False,
        segments: Segments | None = None,
    ) -> Tensor:
        """Logits (batch, last, vocab) for the token after each of the `last` positions.

        `tokens` (batch, time) is always the whole window. Positions in `cache` are not rerun.
        With `one_document`, the caller vouches that no row holds two, so no mask is needed.
        """
        config, sites = self.config, sites or self.sites()
        seen = cache.length if cache else 0
        attention, rope = self.kernels.attention, self.rope[:, seen : tokens.shape[1]]
        if segments is None and not one_document:
            segments = self.segments(tokens)
        if segments is not None:
            assert cache is None
            attention = partial(self.kernels.segment_attention.attend, segments.layout)
            rope = self.rope[:, segments.positions]
        # A position's input reaches two tokens back: the smear, then the bigram.
        x0 = embed_tokens(self, tokens[:, max(0, seen - 2) :], segments, sites)[:, min(seen, 2) :]
        values = None
        if config.value_layers:
            own = sites["value_embed", 0](tokens[:, seen:]).to(self.dtype)
            values = linear(own, (self.value_scale * self.value_proj).to(self.dtype))

        visits = route(config, recurrent)
        skips, lanes = SKIPS[config.skips](self, x0, visits), [x0]
        for slot, (i, _, _) in enumerate(visits):
            attend = partial(cache.attend, slot, attention) if cache else attention
            branches = (
                partial(self.attention_branch, i, values, rope, sites, attend, skips.for_values),
                partial(self.mlp_branch, i, sites),
            )
            if config.two_lanes and i >= self.first_parallel_layer:
                lanes = [skips.join(slot, lanes[0]), lanes[-1]]
                lanes = self.laned_layer(i, lanes, skips.blend(slot, lanes[0]), *branches)
            else:
                lanes = [self.layer(i, skips.enter(slot, merged(lanes)), *branches)]
            lanes[0] = skips.leave(slot, lanes[0])
        x = merged(lanes)
        if cache:
            cache.length = tokens.shape[1]

        logits = sites["head", 0](rms(x[:, -last:] if last else x))
        logits, cap = logits.to(self.stored), config.logit_cap  # out of bf16 before the softmax
        return self.kernels.soft_cap(logits, cap) if cap else logits

    def layer(self, i: int, x: Tensor, attention: Branch, feed: Branch) -> Tensor:
        normed = self.normed(i, x)
        x = x + attention(normed)
        return x + feed(normed if i >= self.first_parallel_layer else self.normed(i, x))

    def laned_layer(
        self, i: int, lanes: list[Tensor], blended: Tensor, attention: Branch, feed: Branch
    ) -> list[Tensor]:
        """Attention reads the first lane, blended, and the MLP the second. Both write to both."""
        attended, fed = attention(self.normed(i, blended)), feed(self.normed(i, lanes[1]))
        shares = self.lanes[i - self.first_parallel_layer].to(self.dtype)
        return [
            share[0] * lane + share[1] * attended + share[2] * fed
            for lane, share in zip(lanes, shares.unbind(), strict=True)
        ]

    def normed(self, i: int, x: Tensor) -> Tensor:
        return rms(x) * (1 / math.sqrt(i + 1) if self.config.damp_by_depth else 1.0)

    def attention_branch(
        self,
        i: int,
        values: Tensor | None,
        rope: Tensor,
        sites: Sites,
        attend: Attention,
        for_values: Tensor | None,
        normed: Tensor,
    ) -> Tensor:
        config, dtype, kernels = self.config, self.dtype, self.kernels
        qkv = sites["qkv", i](normed).unflatten(2, (-1, config.head_width))
        q, k, v, own = kernels.split_heads(qkv, rope, self.q_gain[i].to(dtype))
        if for_values is not None:
            count = config.kv_heads * config.head_width
            v = own = last_outputs(sites["qkv", i], self.normed(i, for_values), count).view_as(v)
        if values is not None and i >= self.first_value_layer:
            scale = self.value_layer_scale[i - self.first_value_layer].to(dtype)
            v = own = v + scale * values.view_as(v)
        heads, gate = attend(q, k, v), None
        if config.head_gate:
            openness = linear(normed[..., :GATE_INPUTS], self.head_gate[i].to(dtype))
            gate = torch.sigmoid(0.5 * openness)
        if i >= config.layers - config.own_value_layers:
            heads = kernels.remove_own_value(heads, own, gate)
        elif gate is not None:
            heads = heads * gate[..., None]
        return sites["wo", i](heads.flatten(2))

    def mlp_branch(self, i: int, sites: Sites, normed: Tensor) -> Tensor:
        up, down = sites["w_up", i], sites["w_down", i]
        unwrapped = isinstance(up, Product) and isinstance(down, Product)
        return (self.kernels.mlp if unwrapped else mlp)(normed, up, down, self.config)


def merged(lanes: list[Tensor]) -> Tensor:
    return lanes[0] if len(lanes) == 1 else (lanes[0] + lanes[1]) / 2


def token_flops(config: ModelConfig, recurrent: bool) -> int:
    """Of the matrix products in a forward and backward pass: 6 for each multiply-add.

    Attention counts as causal over the whole window, also where documents are kept apart.
    """
    passes = config.layers + recurrent * len(config.repeated_layers())
    total = passes * config.seq_len * config.width
    for name, weight in declarations(GPT, config).items():
        if weight.product(name) or weight.role is Role.PROJECTION:
            by_layer = len(weight.shape) == 3
            total += weight.shape.numel() * (passes if by_layer else config.layers) // config.layers
    return 6 * total
