"""The copy head, and the short span that it lets the layers have."""

import pytest
import torch

from model.kernels.cpu import paired_tiles
from model.nn import build_network
from model.nn.context import Context, segment_positions
from model.nn.network import random_network
from model.nn.ops import Kernels, local_attention, sdpa_attention
from model.nn.proof import prove_network
from tests.model.support import APART, COPYING, random_tokens, tiny_config


@pytest.mark.parametrize("kernels", [Kernels(), Kernels(tile_attention=paired_tiles)])
@pytest.mark.parametrize(("span", "time"), [(1, 5), (4, 16), (5, 13), (12, 13)])
def test_local_attention_sees_the_last_keys_of_its_own_document(kernels, span, time):
    generator = torch.Generator().manual_seed(0)
    qkv = [torch.randn(3, time, n, 6, generator=generator).double() for n in (4, 2, 2)]
    qkv = [each.requires_grad_() for each in qkv]
    positions = segment_positions(torch.rand(3, time, generator=generator) < 0.15)
    back = torch.arange(time)[:, None] - torch.arange(time)
    mask = (back >= 0) & (back < span) & (back <= positions[:, None, :, None])
    found, expected = (
        [heads, *torch.autograd.grad(heads.square().sum(), qkv)]
        for heads in (local_attention(kernels, span, positions, *qkv), sdpa_attention(*qkv, mask))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("copy_heads", "reaches"), [(0, False), (1, True)])
def test_only_the_copy_head_sees_past_the_layers_spans(copy_heads, reaches):
    settings = {"model.attention_span": 2, "model.copy_heads": copy_heads}
    network = random_network(build_network, tiny_config(settings).model, Kernels(torch.float64))
    tokens = random_tokens(1, 16).repeat(2, 1)
    tokens[1, :8] = 5
    one, other = network(tokens, Context())[:, -1]
    assert torch.allclose(one, other) != reaches


def test_an_untrained_network_continues_a_repeated_passage():
    settings = {"model.seq_len": 64, "model.width": 128, "model.copy_heads": 1}
    network = build_network(tiny_config(settings).model, Kernels())
    network.initialize(0)
    network.weights["copy_scale"].detach()[1] = 3  # training finds how far to trust it
    passage = 4 + torch.randperm(280, generator=torch.Generator().manual_seed(0))[:32]
    guesses = network(passage.repeat(2)[None])[0].argmax(-1)
    assert torch.equal(guesses[34:-1], passage[3:])
    assert not (guesses[:31] == passage[1:]).any()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        APART | {"model.two_lanes": True, "model.parallel_layers": 3, "model.skips": "gated"},
        APART | {"model.skips": "dense", "model.attention_span": 1},
        APART | {"model.layers": 1, "model.attention_span": 99},
    ],
)
def test_both_are_causal_and_the_cache_gives_the_same_logits(settings):
    assert prove_network(build_network, tiny_config(COPYING | settings).model) is None
