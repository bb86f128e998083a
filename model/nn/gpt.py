"""The transformer. One forward pass serves training, scoring, adapting and sampling."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

from model.config import ModelConfig
from model.nn.cache import KeyValueCache
from model.nn.kernels import Attention, Kernels
from model.nn.parts import Product, Site, mlp, rms
from model.nn.segments import Segments, one_before, segment_positions

# Each is one parameter of shape (layers, out, in), so that Muon and export work in batches.
MATRIX_NAMES = ("wq", "wk", "wv", "wo", "w_up", "w_down")
TABLE_NAMES = ("embed", "bigram_embed", "value_embed")
LOGIT_CAP = 30.0
ROPE_BASE = 10_000.0
GATE_INPUTS = 12

# Every use of a large weight, by (site, layer): the products "qkv", "wo", "w_up", "w_down" and
# "head", and the look-ups in the tables. QAT, calibration and adapters wrap or replace them.
Sites = dict[tuple[str, int], Site]
# A branch's scale is folded into its last matrix, which saves a sweep over its output.
FOLDED_SCALES = {"wo": "attn_scale", "w_down": "mlp_scale"}


class GPT(nn.Module):
    rope: Tensor

    def __init__(self, config: ModelConfig, kernels: Kernels) -> None:
        """Matrices and tables start at zero. `initialize` draws them for training."""
        super().__init__()
        self.config, self.dtype, self.kernels = config, kernels.dtype, kernels
        stored = torch.promote_types(self.dtype, torch.float32)
        layers, width, kv_width = config.layers, config.width, config.kv_heads * config.head_width
        self.first_value_layer = max(0, layers - config.value_layers)
        self.repeated = config.repeated_layers()

        def filled(value: float, *shape: int) -> nn.Parameter:
            return nn.Parameter(torch.full(shape, value, dtype=stored))

        self.embed = filled(0, config.vocab_size, width)
        if config.bigram_rows:
            self.bigram_embed = filled(0, config.bigram_rows, config.bigram_width)
            self.bigram_proj = filled(0, width, config.bigram_width)
            self.bigram_scale = filled(0.05)
        if config.smear:
            self.smear = filled(0, width)
        if config.value_layers:
            self.value_embed = filled(0, config.vocab_size, config.value_width)
            self.value_proj = filled(0, kv_width, config.value_width)
            self.value_scale = filled(0.1)
            self.value_layer_scale = filled(1, layers - self.first_value_layer)
        self.wq = filled(0, layers, width, width)
        self.wk = filled(0, layers, kv_width, width)
        self.wv = filled(0, layers, kv_width, width)
        self.wo = filled(0, layers, width, width)
        self.w_up = filled(0, layers, config.mlp_width, width)
        self.w_down = filled(0, layers, width, config.mlp_width)
        self.q_gain = filled(config.q_gain, layers, config.heads)
        if config.head_gate:
            self.head_gate = filled(0, layers, config.heads, min(GATE_INPUTS, width))
        self.attn_scale = filled(1, layers, width)
        self.mlp_scale = filled(1, layers, width)
        self.mix = nn.Parameter(torch.tensor([[1], [0]], dtype=stored).repeat(layers, 1, width))
        self.skip = filled(1, layers // 2, width)

        rates = ROPE_BASE ** -(torch.arange(0, config.rope_dims, 2).double() / config.rope_dims)
        angles = torch.outer(torch.arange(config.seq_len), rates).unsqueeze(1)
        rope = torch.stack([angles.cos(), angles.sin()])  # (2, seq_len, 1, rope_dims / 2)
        self.register_buffer("rope", rope.to(self.dtype), persistent=False)

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.named_parameters():
            if name in ("embed", "value_embed"):
                weight.normal_(std=0.005 if name == "embed" else 0.01, generator=generator)
            elif name in ("wq", "wk", "wv", "w_up", "bigram_proj", "value_proj"):
                for matrix in weight.view(-1, *weight.shape[-2:]):
                    nn.init.orthogonal_(matrix, generator=generator)

    def sites(self, adjust: Callable[[Tensor], Tensor] | None = None) -> Sites:
        """The plain uses of the weights. The layer matrices first pass through `adjust`."""
        banks = {name: getattr(self, name) for name in MATRIX_NAMES}
        if adjust is not None:  # torch 2.9 cannot trace the truth value of a function
            banks = {name: adjust(bank) for name, bank in banks.items()}
        for name, scale in FOLDED_SCALES.items():
            banks[name] = getattr(self, scale)[..., None] * banks[name]
        wq, wk, wv, wo, up, down = [bank.to(self.dtype) for bank in banks.values()]
        sites: Sites = {("head", 0): Product(self.embed.to(self.dtype))}
        qkv = torch.cat([wq, wk, wv], dim=1)
        for name, bank in (("qkv", qkv), ("wo", wo), ("w_up", up), ("w_down", down)):
            # unbind, not indexing: its gradient is one stack, not a padded copy for each layer.
            for i, matrix in enumerate(bank.unbind()):
                sites[name, i] = Product(matrix)
        for name in TABLE_NAMES:
            if hasattr(self, name):
                sites[name, 0] = partial(embedding, weight=getattr(self, name))
        return sites

    def segments(self, tokens: Tensor) -> Segments | None:
        """Of windows (batch, time). Compiled code takes them as an input."""
        if not self.config.documents_apart:
            return None
        positions = segment_positions(tokens == self.config.bos_id)
        return self.kernels.segment_attention.segments(positions, joined=False)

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
        x0 = self.embed_tokens(tokens[:, max(0, seen - 2) :], segments, sites)[:, min(seen, 2) :]
        values = None
        if config.value_layers:
            own = sites["value_embed", 0](tokens[:, seen:]).to(self.dtype)
            values = linear(own, (self.value_scale * self.value_proj).to(self.dtype))

        middle = config.layers // 2
        passes = [(i, True) for i in range(config.layers)]
        if recurrent:
            passes[middle + 1 : middle + 1] = [(i, False) for i in self.repeated]
        x = x0
        kept: list[Tensor] = []
        for slot, (i, first_visit) in enumerate(passes):
            if first_visit and i >= middle and kept:
                x = x + self.skip[i - middle].to(self.dtype) * kept.pop()
            attend = partial(cache.attend, slot, attention) if cache else attention
            x = self.layer(i, x, x0, values, rope, sites, attend)
            if first_visit and i < middle:
                kept.append(x)
        if cache:
            cache.length = tokens.shape[1]

        logits = sites["head", 0](rms(x[:, -last:] if last else x))
        logits = logits.to(self.embed.dtype)  # out of bf16 before the cap and the softmax
        return LOGIT_CAP * torch.tanh(logits / LOGIT_CAP)

    def embed_tokens(self, tokens: Tensor, segments: Segments | None, sites: Sites) -> Tensor:
        e = sites["embed", 0](tokens)  # (batch, time, width)
        if self.config.bigram_rows:
            spare_row, before = self.config.bigram_rows - 1, one_before(tokens, segments, -1)
            hashes = ((36313 * tokens) ^ (27191 * before)) % max(1, spare_row)
            hashes = hashes.masked_fill(before < 0, spare_row)
            pairs = sites["bigram_embed", 0](hashes).to(self.dtype)
            e = e + linear(pairs, (self.bigram_scale * self.bigram_proj).to(self.dtype))
        e = rms(e)
        if self.config.smear:
            gate = torch.sigmoid(self.smear)
            e = (1 - gate) * e + gate * one_before(e, segments, 0)
        return e.to(self.dtype)

    def layer(
        self,
        i: int,
        x: Tensor,
        x0: Tensor,
        values: Tensor | None,
        rope: Tensor,
        sites: Sites,
        attend: Attention,
    ) -> Tensor:
        config, dtype, kernels = self.config, self.dtype, self.kernels
        damping = 1 / math.sqrt(i + 1) if config.damp_by_depth else 1.0
        mix = self.mix[i].to(dtype)
        x = mix[0] * x + mix[1] * x0
        normed = rms(x) * damping

        qkv = sites["qkv", i](normed).unflatten(2, (-1, config.head_width))
        q, k, v, own = kernels.split_heads(qkv, rope, self.q_gain[i].to(dtype))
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
        x = x + sites["wo", i](heads.flatten(2))

        if i < config.layers - config.parallel_layers:
            normed = rms(x) * damping
        up, down = sites["w_up", i], sites["w_down", i]
        unwrapped = isinstance(up, Product) and isinstance(down, Product)
        return x + (kernels.mlp if unwrapped else mlp)(normed, up, down, config.mlp_leak)


def weight_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in GPT(config, Kernels()).named_parameters()}


def token_flops(config: ModelConfig, recurrent: bool) -> int:
    """Of the matrix products in a forward and backward pass: 6 for each multiply-add.

    Attention counts as causal over the whole window, also where documents are kept apart.
    """
    shapes = weight_shapes(config)
    layer = sum(shapes[name][1:].numel() for name in MATRIX_NAMES) + config.seq_len * config.width
    others = [shapes[name] for name in ("embed", "bigram_proj", "value_proj") if name in shapes]
    passes = config.layers + recurrent * len(config.repeated_layers())
    return 6 * (passes * layer + sum(shape.numel() for shape in others))
