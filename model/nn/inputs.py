"""From tokens to x0, the state that the first layer reads: the table, the bigram and the smear."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from model.config import ModelConfig
from model.nn.network import Sites
from model.nn.parts import GATE_INPUTS, RMS_EPSILON, rms
from model.nn.segments import Segments, one_before
from model.nn.weights import projection, scalars, table

SMALL_TABLES = "bigram, value tables"


def input_weights(config: ModelConfig) -> dict[str, nn.Parameter]:
    """All but the table of tokens, which is the head too."""
    weights = {}
    if config.bigram_rows:
        weights["bigram_embed"] = table(config.bigram_rows, config.bigram_width, 0.0, SMALL_TABLES)
        weights["bigram_proj"] = projection(config.width, config.bigram_width, part=SMALL_TABLES)
        weights["bigram_scale"] = scalars(start=0.05)
    if config.smear and config.smear_gate:
        weights["smear_scale"] = scalars(start=0.0)
        weights["smear_gate"] = scalars(min(GATE_INPUTS, config.width), start=0.0)
    elif config.smear:
        weights["smear"] = scalars(config.width, start=0.0)
    return weights


def embed_tokens(network: Any, tokens: Tensor, segments: Segments | None, sites: Sites) -> Tensor:
    config, dtype = network.config, network.dtype
    e = sites["embed", 0](tokens)  # (batch, time, width)
    if config.bigram_rows:
        spare_row, before = config.bigram_rows - 1, one_before(tokens, segments, -1)
        hashes = ((36313 * tokens) ^ (27191 * before)) % max(1, spare_row)
        hashes = hashes.masked_fill(before < 0, spare_row)
        pairs = sites["bigram_embed", 0](hashes).to(dtype)
        e = e + linear(pairs, (network.bigram_scale * network.bigram_proj).to(dtype))
    if config.smear and config.smear_gate:
        return gated_smear(network, e.to(dtype), tokens, segments)
    e = rms(e)
    if config.smear:
        gate = torch.sigmoid(network.smear)
        e = (1 - gate) * e + gate * one_before(e, segments, 0)
    return e.to(dtype)


def gated_smear(network: Any, e: Tensor, tokens: Tensor, segments: Segments | None) -> Tensor:
    openness = (e[..., :GATE_INPUTS] * network.smear_gate).sum(-1)
    gate = network.smear_scale * torch.sigmoid(openness) * (tokens != network.config.bos_id)
    e = (e + gate[..., None] * one_before(e, segments, 0)).to(e.dtype)
    # With `rms`, the compiler keeps this sum in fp32, and every pass reads twice the bytes.
    mean_square = e.to(network.stored).square().mean(-1, keepdim=True)
    return (e * torch.rsqrt(mean_square + RMS_EPSILON)).to(e.dtype)
