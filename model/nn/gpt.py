"""The transformer. One forward pass serves training, scoring, test-time training and sampling.

Each module holds its weights for all layers, as banks, and is called with the number of a layer.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from model.config import ModelConfig
from model.nn.context import Context
from model.nn.network import Network, Sites
from model.nn.ops import ACTIVATIONS, RMS_EPSILON, Kernels, rms_norm
from model.nn.residual import SKIPS, route
from model.nn.weights import matrix, normal, projection, scalars, table

GATE_INPUTS = 12  # the first channels, which are all that a gate reads
SMALL_TABLES = "bigram, value tables"  # their bar in the plot of bytes


class Shared(NamedTuple):
    """What all layers of one forward pass read."""

    context: Context
    sites: Sites
    kernels: Kernels
    rope: Tensor  # (2, [batch,] time, 1, rope_dims / 2): cosines and sines
    token_values: Tensor | None  # (batch, time, kv_heads * head_width)


class Embedding(nn.Module):
    """The token table, which is the head too; a hashed table of token pairs; and the smear.

    The smear mixes each token's vector with that of the token before it.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.embed = table(
            config.vocab_size, width, normal(0.005), "embedding", site="head", adapted=True
        )
        if config.bigram_rows:
            self.bigram_embed = table(config.bigram_rows, config.bigram_width, 0.0, SMALL_TABLES)
            self.bigram_proj = projection(width, config.bigram_width, part=SMALL_TABLES)
            self.bigram_scale = scalars(start=0.05)
        if config.smear and config.smear_gate:
            self.smear_scale = scalars(start=0.0)
            self.smear_gate = scalars(min(GATE_INPUTS, width), start=0.0)
        elif config.smear:
            self.smear = scalars(width, start=0.0)

    def forward(self, tokens: Tensor, context: Context, sites: Sites, dtype: torch.dtype) -> Tensor:
        config = self.config
        x = sites["embed", 0](tokens)  # (batch, time, width)
        if config.bigram_rows:
            (previous,), first_row = context.before(tokens, fill=-1), config.bigram_rows - 1
            hashes = ((36313 * tokens) ^ (27191 * previous)) % max(1, first_row)
            hashes = hashes.masked_fill(previous < 0, first_row)  # a first token has no pair
            pairs = sites["bigram_embed", 0](hashes).to(dtype)
            x = x + F.linear(pairs, (self.bigram_scale * self.bigram_proj).to(dtype))
        if config.smear and config.smear_gate:
            return self.gated_smear(x.to(dtype), tokens, context)
        x = rms_norm(x)
        if config.smear:
            gate = torch.sigmoid(self.smear)
            x = (1 - gate) * x + gate * context.before(x)[0]
        return x.to(dtype)

    def gated_smear(self, x: Tensor, tokens: Tensor, context: Context) -> Tensor:
        openness = (x[..., :GATE_INPUTS] * self.smear_gate).sum(-1)
        gate = self.smear_scale * torch.sigmoid(openness) * (tokens != self.config.bos_id)
        x = (x + gate[..., None] * context.before(x)[0]).to(x.dtype)
        # With `rms_norm`, the compiler keeps this sum in fp32, and layers read twice the bytes.
        mean_square = x.to(gate.dtype).square().mean(-1, keepdim=True)
        return (x * torch.rsqrt(mean_square + RMS_EPSILON)).to(x.dtype)


class Attention(nn.Module):
    """Grouped-query attention (Ainslie et al., 2023), with QK-norm, RoPE, XSA and a head gate.

    The last layers add a table's vector for each token to its values, after modded-nanogpt's
    value embeddings.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, layers, width = config, config.layers, config.width
        kv_width = config.kv_heads * config.head_width
        self.first_value_layer = max(0, layers - config.value_layers)
        if config.value_layers:
            vocab, value_width = config.vocab_size, config.value_width
            self.value_embed = table(vocab, value_width, normal(0.01), SMALL_TABLES)
            self.value_proj = projection(kv_width, value_width, part=SMALL_TABLES)
            self.value_scale = scalars(start=0.1)
            self.value_layer_scale = scalars(layers - self.first_value_layer, start=1.0)
        self.wq = matrix(layers, width, width, part="attention", site="qkv", adapted=True)
        self.wk = matrix(layers, kv_width, width, part="attention", site="qkv")
        self.wv = matrix(layers, kv_width, width, part="attention", site="qkv")
        self.wo = matrix(
            layers, width, width, start=0.0, part="attention", scale="attn_scale", bypass="qkv"
        )
        self.q_gain = scalars(layers, config.heads, start=config.q_gain)
        if config.head_gate:
            self.head_gate = scalars(layers, config.heads, min(GATE_INPUTS, width), start=0.0)
        self.attn_scale = scalars(layers, width, start=1.0)

    def token_values(self, tokens: Tensor, sites: Sites, dtype: torch.dtype) -> Tensor | None:
        if not self.config.value_layers:
            return None
        rows = sites["value_embed", 0](tokens).to(dtype)
        return F.linear(rows, (self.value_scale * self.value_proj).to(dtype))

    def forward(self, x: Tensor, layer: int, shared: Shared) -> Tensor:
        config, (context, sites, kernels, rope, token_values) = self.config, shared
        gain = self.q_gain[layer].to(x.dtype)
        # q is (batch, time, heads, head_width). k and v have kv_heads.
        q, k, v, own_v = kernels.qk_norm_rope(x, sites["qkv", layer], rope, gain)
        if token_values is not None and layer >= self.first_value_layer:
            scale = self.value_layer_scale[layer - self.first_value_layer].to(x.dtype)
            v = own_v = v + scale * token_values.view_as(v)
        heads, gate = context.attend(kernels, q, k, v, config.attention_span), None
        if config.head_gate:
            openness = F.linear(x[..., :GATE_INPUTS], self.head_gate[layer].to(x.dtype))
            gate = torch.sigmoid(0.5 * openness)  # (batch, time, heads)
        if layer >= config.layers - config.own_value_layers:
            return kernels.xsa(heads, own_v, gate, sites["wo", layer])
        if gate is not None:
            heads = heads * gate[..., None]
        return sites["wo", layer](heads.flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        config.require(config.activation in ACTIVATIONS, "activation", " or ".join(ACTIVATIONS))
        self.config, layers, width, units = config, config.layers, config.width, config.mlp_width
        self.w_up = matrix(layers, units, width, part="MLP", adapted=True)
        if config.activation == "swiglu":
            self.w_swish = matrix(layers, units, width, part="MLP", site="w_up")
        self.w_down = matrix(
            layers, width, units, start=0.0, part="MLP", scale="mlp_scale", bypass="w_up"
        )
        self.mlp_scale = scalars(layers, width, start=1.0)

    def forward(self, x: Tensor, layer: int, shared: Shared) -> Tensor:
        up, down = shared.sites["w_up", layer], shared.sites["w_down", layer]
        return shared.kernels.mlp(x, up, down, self.config)


class CopyHead(nn.Module):
    """An induction head (Olsson et al., 2022, arXiv:2209.11895) that is wired in from the start.

    A position's key is the query of the position before it, and its value is its token's vector.
    So each query finds the tokens that followed states like its own. A network takes many tokens
    to find this circuit by itself, and a small one never does.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        heads, width = config.copy_heads, config.width
        self.head_width = width // heads
        self.place = (config.layers - 1) // 2  # of the pass that it follows
        self.w_match = matrix(width, width, part="attention")
        self.match_gain = scalars(heads, 1, start=1.0)
        # What it finds is added twice: there, and before the head.
        self.copy_scale = scalars(2, width, start=torch.tensor([[0.8], [0.1]]))
        self.copy_gate = scalars(2, width, start=0.0)

    def forward(self, x: Tensor, tokens: Tensor, shared: Shared) -> tuple[Tensor, Tensor]:
        """x with what it finds, and that alone."""
        sites, context, normed = shared.sites, shared.context, rms_norm(x)
        q = rms_norm(sites["w_match", 0](normed).unflatten(2, (-1, self.head_width)))
        k, v = context.before(q)[0], rms_norm(sites["embed", 0](tokens)).to(x.dtype).view_as(q)
        sharpened = q * self.match_gain.to(x.dtype)
        found = context.attend(shared.kernels, sharpened, k, v).reshape(x.shape)
        return x + self.gated(found, normed, 0), found

    def finish(self, x: Tensor, found: Tensor) -> Tensor:
        normed = rms_norm(x)
        return normed + self.gated(found, normed, 1)

    def gated(self, found: Tensor, normed: Tensor, use: int) -> Tensor:
        gate, scale = (each[use].to(found.dtype) for each in (self.copy_gate, self.copy_scale))
        return 2 * torch.sigmoid(0.2 * (normed * gate).sum(-1, keepdim=True)) * (scale * found)


class Block(nn.Module):
    """A pre-norm layer. In the last ones, attention and the MLP are parallel, as in GPT-J."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.first_parallel = config, max(0, config.layers - config.parallel_layers)
        self.attention = Attention(config)
        self.mlp = MLP(config)

    def norm(self, x: Tensor, layer: int) -> Tensor:
        """With LayerNorm scaling (Sun et al., "The Curse of Depth", 2025)."""
        return rms_norm(x) * (1 / math.sqrt(layer + 1) if self.config.damp_by_depth else 1.0)

    def forward(self, x: Tensor, layer: int, shared: Shared) -> Tensor:
        normed = self.norm(x, layer)
        x = x + self.attention(normed, layer, shared)
        if layer < self.first_parallel:
            normed = self.norm(x, layer)
        return x + self.mlp(normed, layer, shared)


class GPT(Network):
    rope: Tensor

    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        super().__init__(config, kernels)
        self.embedding = Embedding(config)
        self.block = Block(config)
        self.skips = self.make_skips()
        self.copy_head = CopyHead(config) if config.copy_heads else None
        self.first_two_lanes = self.block.first_parallel if config.two_lanes else config.layers
        if self.first_two_lanes < config.layers:
            shares = torch.tensor([1.1, 1.0, 1.0])  # of the lane itself, attention and the MLP
            self.lanes = scalars(config.layers - self.first_two_lanes, 2, 3, start=shares)
        self.register_buffer("rope", rope_table(config).to(self.dtype), persistent=False)
        self.collect_weights()

    def make_skips(self) -> Any:
        self.config.require(self.config.skips in SKIPS, "skips", f"{', '.join(SKIPS)} or dense")
        return SKIPS[self.config.skips](self.config)

    def embed(self, tokens: Tensor, context: Context, sites: Sites) -> tuple[Tensor, Shared]:
        rope = self.rope[:, context.begin(tokens)]
        x0 = self.embedding(tokens, context, sites, self.dtype)
        token_values = self.block.attention.token_values(tokens, sites, self.dtype)
        return x0, Shared(context, sites, self.kernels, rope, token_values)

    def hidden(self, tokens: Tensor, context: Context, sites: Sites) -> Tensor:
        x0, shared = self.embed(tokens, context, sites)
        lanes = [x0]  # the residual stream has one lane, or two in the last layers
        saved: list[Tensor] = []  # outputs that wait for their skips
        for visit in route(self.config, self.recurrent):
            skipped = None if visit.skip is None else saved.pop()
            if visit.layer < self.first_two_lanes:
                x = self.skips(merged(lanes), skipped, x0, visit)
                lanes = [self.block(x, visit.layer, shared)]
            else:
                lanes = [self.skips.join(lanes[0], skipped, visit), lanes[-1]]
                x = self.skips.blend(lanes[0], x0, visit)
                lanes = self.two_lane_block(x, lanes, visit.layer, shared)
            if visit.saved:
                saved.append(lanes[0])
            if self.copy_head and visit.place == self.copy_head.place:
                lanes[0], found = self.copy_head(lanes[0], tokens, shared)
        return self.copy_head.finish(merged(lanes), found) if self.copy_head else merged(lanes)

    def two_lane_block(
        self, x: Tensor, lanes: list[Tensor], layer: int, shared: Shared
    ) -> list[Tensor]:
        """Attention reads x, from the first lane, and the MLP the second. Both write to both."""
        block = self.block
        attended = block.attention(block.norm(x, layer), layer, shared)
        fed = block.mlp(block.norm(lanes[1], layer), layer, shared)
        shares = self.lanes[layer - self.first_two_lanes].to(self.dtype)  # (2, 3)
        return [
            share[0] * lane + share[1] * attended + share[2] * fed
            for lane, share in zip(lanes, shares.unbind(), strict=True)
        ]

    def head(self, x: Tensor, sites: Sites) -> Tensor:
        logits = sites["head", 0](rms_norm(x)).to(self.stored)  # out of bf16 before the softmax
        cap = self.config.logit_cap
        return self.kernels.soft_cap(logits, cap) if cap else logits


def merged(lanes: list[Tensor]) -> Tensor:
    return lanes[0] if len(lanes) == 1 else (lanes[0] + lanes[1]) / 2


def rope_table(config: ModelConfig) -> Tensor:
    """(2, seq_len, 1, rope_dims / 2): the cosine and sine of each position's angles."""
    shape_only = torch.empty(2, config.seq_len, 1, config.rope_dims // 2)
    if shape_only.is_meta:  # where arithmetic would import the compiler
        return shape_only
    pairs = torch.arange(0, config.rope_dims, 2).double() / config.rope_dims
    angles = torch.outer(torch.arange(config.seq_len), config.rope_base**-pairs)
    return torch.stack([angles.cos(), angles.sin()]).unsqueeze(2)
