"""Batches as segments, and the three kernels that attend within them."""

import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import cross_entropy

from model.kernels.attention import FLASH_SEGMENTS, FLEX_SEGMENTS, MASK_BLOCK
from model.nn.context import Cache, Context, Segments, segment_positions
from model.nn.gpt import GPT
from model.nn.ops import MASKED_SEGMENTS, Kernels
from model.recipes import CONFIG_FOLDER, load_config
from model.train.loader import NO_TARGET, BatchShare, ShardLoader
from model.train.trainer import summed_loss
from model.world import World
from tests.model.kernels import flash_stand_in
from tests.model.support import CPU, random_model, random_tokens, ring_of, tiny_config

BOS, WINDOW = 1, 16
LONG_ROWS = {"model.documents_apart": True, "model.head_gate": True, "train.row_tokens": 64}


@pytest.fixture(autouse=True)
def flash(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", flash_stand_in)
    flash_stand_in.calls.clear()
    torch.compiler.reset()


def drawn_positions(windows, time, rate, row):
    opens = torch.rand(windows, time, generator=torch.Generator().manual_seed(0)) < rate
    return segment_positions(opens, row)


def network(kernel=MASKED_SEGMENTS):
    trained = random_model(LONG_ROWS)
    model = GPT(trained.config, Kernels(segment_attention=kernel))
    model.load(trained.weights)
    model.recurrent = True
    return model


def text_with_documents(*starts):
    text = random_tokens(8 * WINDOW + 1)
    text[[*starts]] = BOS
    return text


def passes_of(text, settings=(), rank=0, size=1, kernel=MASKED_SEGMENTS):
    share = BatchShare(tiny_config(LONG_ROWS | dict(settings)), World(CPU, rank, size))
    return share.passes(text.unfold(0, WINDOW + 1, WINDOW)[share.windows], kernel)


def token_losses(model, passes):
    losses = []
    for inputs, targets, segments, _ in passes:
        logits, real = model(inputs, segments), targets != NO_TARGET
        losses.append(cross_entropy(logits[real], targets[real], reduction="none"))
    return torch.cat(losses)


def test_every_context_shows_the_same_earlier_positions():
    x = torch.arange(1, 15).view(2, 7)
    expected = [[[-1] * back + row[:-back] for row in x.tolist()] for back in (1, 2, 3)]

    def cached(cache):
        pieces = []
        for piece in x.tensor_split([1, 2, 6], 1):
            cache.begin(piece)
            pieces.append(torch.stack(cache.before(piece, 3, fill=-1)))
        return torch.cat(pieces, 2)

    # The second document begins in the first window of a row, and runs on into the next.
    segments = Segments(torch.arange(14).view(7, 2) % 7, MASKED_SEGMENTS, joined=True)
    joined = torch.stack(segments.before(x.view(7, 2), 3, fill=-1)).view(3, 2, 7)
    for found in (torch.stack(Context().before(x, 3, -1)), joined, cached(Cache())):
        assert found.tolist() == expected


@pytest.mark.parametrize("capacity", [0, 16])
def test_a_fork_goes_on_from_where_it_was_made(capacity):
    model, tokens, cache = network().requires_grad_(False), random_tokens(3, 9), Cache(capacity)
    model(tokens[:, :5], cache)
    fork = cache.fork(rows=2)
    model(random_tokens(3, 2, seed=1), cache)
    assert (cache.length, fork.length) == (7, 5)
    expected = model(tokens[:2], Context(), last=4)
    torch.testing.assert_close(model(tokens[:2, 5:], fork), expected, atol=1e-4, rtol=1e-4)


def test_a_segment_opens_at_a_bos_at_a_row_and_after_a_window():
    opens = torch.zeros(5, 4, dtype=torch.bool)
    opens[0, 1] = opens[2, 2] = True
    expected = [[0, 0, 1, 2], [3, 0, 1, 2], [3, 0, 0, 1], [0, 1, 2, 3], [0, 1, 2, 3]]
    assert segment_positions(opens, row=3).tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [MASKED_SEGMENTS, FLASH_SEGMENTS])
def test_each_segment_has_the_loss_that_it_has_alone(kernel):
    text, plain = text_with_documents(5, 6, 47, 64, 100), network()
    bounds = [0, 5, 6, 22, 38, 47, 63, 64, 80, 96, 100, 116, 128]
    alone = [
        cross_entropy(
            plain(text[None, a:b], Context())[0],
            text[a + 1 : b + 1],
            reduction="none",
        )
        for a, b in pairwise(bounds)
    ]
    found = token_losses(network(kernel), passes_of(text, kernel=kernel))
    torch.testing.assert_close(found, torch.cat(alone), atol=1e-4, rtol=1e-4)
    assert set(flash_stand_in.calls) == ({12} if kernel is FLASH_SEGMENTS else set())


@pytest.mark.parametrize("kernel", [MASKED_SEGMENTS, FLASH_SEGMENTS])
def test_editing_one_document_changes_no_loss_in_another(kernel):
    text, model = text_with_documents(10, 39, 90), network(kernel)
    edited = text.clone()
    edited[11:39] = 9
    before, after = (token_losses(model, passes_of(each, kernel=kernel)) for each in (text, edited))
    assert (before != after).nonzero().flatten().tolist() == list(range(10, 39))


@pytest.mark.slow
@pytest.mark.parametrize("row_tokens", [0, 32, 128])
@pytest.mark.parametrize(("ranks", "pass_tokens"), [(1, 48), (3, 128), (11, 16)])
def test_ranks_and_passes_change_neither_the_loss_nor_the_gradient(row_tokens, ranks, pass_tokens):
    text, model = text_with_documents(5, 47, 48, 100), network()

    def loss_and_gradients(size, tokens):
        settings = {"train.row_tokens": row_tokens, "train.micro_batch_tokens": tokens}
        parts = [part for rank in range(size) for part in passes_of(text, settings, rank, size)]
        targets = torch.cat([part.targets[part.targets != NO_TARGET] for part in parts])
        assert torch.equal(targets, text[1:])
        loss = sum(summed_loss(model, part, None, None) for part in parts) / len(targets)
        return loss, torch.autograd.grad(loss, [*model.parameters()])

    torch.testing.assert_close(loss_and_gradients(ranks, pass_tokens), loss_and_gradients(1, 128))


def test_frontier_gives_each_of_eight_gpus_one_row_with_no_padding():
    config = load_config(CONFIG_FOLDER / "frontier.toml", {})
    for rank in range(8):
        share = BatchShare(config, World(torch.device("cuda"), rank, 8))
        assert (share.row, share.shape, share.cuts) == (32, (32, 3072), [(0, 32)])


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({}, 4),
        ({"train.row_tokens": 0}, 1),
        ({"train.row_tokens": 63}, 2),
        ({"train.row_tokens": 10**6}, 8),
        ({"train.batch_tokens": 7 * WINDOW}, 1),
        ({"model.documents_apart": False}, 1),
    ],
)
def test_a_row_is_the_most_windows_that_divide_the_batch(settings, windows):
    assert tiny_config(LONG_ROWS | settings).row_windows == windows


def test_shuffled_rows_are_consecutive_text_and_an_epoch_has_each_token_once():
    loader = ShardLoader(ring_of(200, 184), tiny_config(LONG_ROWS), World(CPU))
    rows = torch.cat([loader.batch(step)[:, 1:] for step in range(3)]).view(6, 64)
    assert (rows.diff() % 384 == 1).all() and (rows[:, 0].diff() % 384 != 64).any()
    assert np.array_equal(rows.flatten().sort().values, np.arange(384))


@pytest.mark.parametrize("rate", [0, 0.002, 0.03])
@pytest.mark.parametrize("row", [1, 3])
def test_the_block_lists_allow_exactly_the_same_segment(rate, row):
    positions = drawn_positions(3, 300, rate, row)
    mask, places = Segments(positions, FLEX_SEGMENTS, row > 1).layout, torch.arange(900)
    ids = (positions.flatten() == 0).cumsum(0)

    def listed(counts, indices):
        marks = (torch.arange(8) < counts[..., None]).int()
        chosen = torch.zeros_like(indices).scatter(3, indices.long(), marks)[0, 0]
        return chosen[places // MASK_BLOCK][:, places // MASK_BLOCK].bool()

    partial = listed(mask.kv_num_blocks, mask.kv_indices)
    whole = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    inside = mask.mask_mod(0, 0, places[:, None], places)
    expected = (ids[:, None] == ids) & (places <= places[:, None])
    assert torch.equal(whole | (partial & inside), expected)
    assert not (whole & partial).any() and mask.sparsity() > 55


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [MASKED_SEGMENTS, FLEX_SEGMENTS, FLASH_SEGMENTS])
@pytest.mark.parametrize("row", [1, 3])
def test_each_kernel_equals_attention_on_one_segment_at_a_time(kernel, row):
    torch.manual_seed(0)
    positions = drawn_positions(3, 75, 0.02, row)
    q, k, v = (torch.randn(3, 75, heads, 16) for heads in (4, 2, 2))
    bounds = torch.tensor([*(positions.flatten() == 0).nonzero().flatten(), 225])
    expected = flash_stand_in.each_segment(bounds, *(each.flatten(0, 1) for each in (q, k, v)))
    traced = torch.compile(kernel.attend, backend="aot_eager", fullgraph=True)
    found = traced(Segments(positions, kernel, row > 1).layout, q, k, v)
    torch.testing.assert_close(found, expected.view_as(q))


@pytest.mark.slow
def test_flash_attention_trains_in_one_graph_whatever_the_number_of_segments():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(summed_loss, backend=counter, fullgraph=True, dynamic=False)
    for starts in ([], [5], range(0, 128, 3), range(128)):
        results = []
        for loss, kernel in ((compiled, FLASH_SEGMENTS), (summed_loss, MASKED_SEGMENTS)):
            model, (part,) = network(kernel), passes_of(text_with_documents(*starts), kernel=kernel)
            total = loss(model, part, None, None) / 128
            results.append((total, torch.autograd.grad(total, [*model.parameters()])))
        torch.testing.assert_close(*results)
    assert counter.frame_count == 1 and len(set(flash_stand_in.calls)) == 4
