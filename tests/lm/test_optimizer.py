from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from model.config import TrainConfig
from model.nn.gpt import GPT
from model.nn.kernels import Kernels
from model.train.loader import ShardLoader, TokenRing
from model.train.muon import POLAR_EXPRESS, Muon, orthogonalize
from model.train.schedule import Phase, Position, Schedule
from model.train.trainer import Trainer
from model.world import World
from tests.lm.support import (
    CPU,
    MATRIX_NAMES,
    TABLE_NAMES,
    random_model,
    random_tokens,
    tiny_config,
)


def test_muon_equals_the_one_in_torch():
    torch.manual_seed(0)
    banks = [torch.randn(2, *shape) for shape in [(16, 16), (8, 16), (48, 16), (16, 48)]]
    single = [matrix.clone() for bank in banks for matrix in bank]
    start = [matrix.clone() for matrix in single]
    plain = partial(orthogonalize, normalize_rows=False, polar_express=False)
    ours = Muon(
        banks, TrainConfig(matrix_lr=0.02, weight_decay=0.1), World(CPU), torch.float32, plain
    )
    theirs = torch.optim.Muon(single, lr=0.02, weight_decay=0.1, momentum=0.9)
    for _ in range(4):
        for bank in banks:
            bank.grad = torch.randn_like(bank)
        for matrix, gradient in zip(single, (g for b in banks for g in b.grad), strict=True):
            matrix.grad = gradient.clone()
        theirs.step()
        ours.sum_gradients()
        ours.step(torch.tensor(1.0), Phase(1.0, 0.9, False, False))
    for got, expected, old in zip((m for b in banks for m in b), single, start, strict=True):
        assert (got - expected).norm() < 0.05 * (expected - old).norm()  # theirs works in bf16


def obvious_update(gradient, frontier):
    if frontier:
        gradient = gradient / gradient.norm(dim=1, keepdim=True)
    x = gradient.T if gradient.shape[0] > gradient.shape[1] else gradient
    x = x / x.norm()
    for a, b, c in POLAR_EXPRESS if frontier else [(3.4445, -4.7750, 2.0315)] * 5:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    stretch = max(1, gradient.shape[0] / gradient.shape[1]) ** 0.5
    return stretch * (x.T if gradient.shape[0] > gradient.shape[1] else x)


@pytest.mark.parametrize(("rows_in_a_pass", "frontier"), [(8, False), (3, False), (8, True)])
def test_steps_equal_the_recipe_written_out(rows_in_a_pass, frontier):
    options = dict.fromkeys(["train.normalize_rows", "train.polar_express"], frontier)
    config = tiny_config(options | {"train.micro_batch_tokens": 16 * rows_in_a_pass})
    trainer = Trainer(config, World(CPU), Kernels(), 0.2, compiled=False)
    twin = GPT(config.model, Kernels())
    for model in (trainer.model, twin):
        model.load_state_dict(random_model().weights)
    weights = dict(twin.named_parameters())
    groups = [
        {"params": [weight], "lr": 0.5 * (0.035 if name in TABLE_NAMES else 0.025)}
        for name, weight in weights.items()
        if name not in MATRIX_NAMES
    ]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.095)
    momentum = dict.fromkeys(MATRIX_NAMES, 0)
    average = dict.fromkeys(weights, 0)
    for number in (1, 2, 3):
        batch = random_tokens(8, 17, seed=number)
        loss = trainer.step(trainer.passes(batch), Phase(0.5, 0.9, True, False), number)
        twin.zero_grad()
        expected = cross_entropy(twin(batch[:, :-1], True).flatten(0, 1), batch[:, 1:].flatten())
        expected.backward()
        assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
        assert torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.3) > 0.3
        adamw.step()
        with torch.no_grad():
            for name in MATRIX_NAMES:
                momentum[name] = 0.9 * momentum[name] + weights[name].grad
                nesterov = weights[name].grad + 0.9 * momentum[name]
                update = torch.stack([obvious_update(matrix, frontier) for matrix in nesterov])
                weights[name].mul_(1 - 0.011 * 0.095).sub_(0.011 * update)
            average = {name: 0.8 * average[name] + 0.2 * w for name, w in weights.items()}
    corrected = {name: total / (1 - 0.8**3) for name, total in average.items()}
    torch.testing.assert_close(trainer.weights, weights, atol=5e-4, rtol=0)
    torch.testing.assert_close(trainer.average, corrected, atol=5e-4, rtol=0)


def test_the_published_schedule():
    schedule = Schedule(TrainConfig())

    def at(step):
        return schedule.phase(step, step / 5500)

    assert (at(0).rate, at(500).rate) == pytest.approx((1, 1))
    assert at(3000).rate == pytest.approx(0.5)
    assert [at(s).momentum for s in (0, 750, 1500, 5000)] == pytest.approx(
        [0.92, 0.955, 0.99, 0.99]
    )
    assert not at(1920).recurrent and at(1930).recurrent
    assert not at(4740).qat and at(4760).qat


def test_the_frontier_schedule_falls_over_its_last_share_and_stops_at_the_floor():
    schedule = Schedule(TrainConfig(warmdown_steps=20_000, warmdown_share=0.85, min_rate=0.1))
    rates = [schedule.phase(round(5000 * at), at).rate for at in (0.1, 0.15, 0.575, 0.915, 0.99)]
    assert rates == pytest.approx([1, 1, 0.5, 0.1, 0.1])


def test_polar_express_brings_singular_values_near_one():
    x = (
        torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0))
        * torch.logspace(0, -1.5, 16)[:, None]
    )
    values = torch.linalg.svdvals(orthogonalize(x, torch.zeros(2, 1, 1).bool(), False, True))
    assert 0.85 < values.min() <= values.max() < 1.15


def test_a_short_run_still_starts_at_the_full_rate():
    schedule = Schedule(TrainConfig(iterations=4))
    assert [schedule.phase(step, step / 4).rate for step in range(4)] == [1, 0.75, 0.5, 0.25]


def test_progress_is_the_further_of_steps_and_clock_and_never_falls():
    schedule = Schedule(TrainConfig(iterations=100, max_seconds=12))
    assert schedule.progress(Position(step=80, seconds=6, setup_seconds=1), reserve=1) == 0.8
    assert schedule.progress(Position(step=10, seconds=6, setup_seconds=1), reserve=1) == 0.5
    assert schedule.progress(Position(step=10, seconds=6, progress=0.9), reserve=1) == 0.9
    assert schedule.progress(Position(step=10, seconds=6), reserve=20) == 1


def ring_of(*sizes):
    parts = np.split(np.arange(sum(sizes), dtype=np.uint16), np.cumsum(sizes)[:-1])
    return TokenRing([SimpleNamespace(tokens=lambda part=part: part) for part in parts])


@pytest.mark.parametrize("sizes", [(5,), (100, 3, 50), (16, 16)])
def test_rows_run_across_shards_and_epochs(sizes):
    loader = ShardLoader(ring_of(*sizes), tiny_config({"train.shuffle": False}), World(CPU))
    for step, batch in zip(range(2, 6), loader.batches(2), strict=False):
        starts = (8 * step + torch.arange(8)[:, None]) * 16
        assert torch.equal(batch, (starts + torch.arange(17)) % sum(sizes))


def test_a_shuffled_epoch_has_each_token_once():
    loader = ShardLoader(ring_of(200, 184), tiny_config(), World(CPU))
    epochs = [torch.cat([loader.batch(3 * e + s)[:, 1:] for s in range(3)]) for e in range(2)]
    assert all(sorted(epoch.flatten().tolist()) == list(range(384)) for epoch in epochs)
    assert not torch.equal(*epochs)


@pytest.mark.parametrize("ranks", [2, 3, 11])
def test_the_ranks_share_one_global_batch(ranks):
    def batch(rank, size):
        return ShardLoader(ring_of(999), tiny_config(), World(CPU, rank, size)).batch(4)

    assert torch.equal(torch.cat([batch(rank, ranks) for rank in range(ranks)]), batch(0, 1))


def test_the_rate_warms_up_without_turning_qat_on():
    schedule = Schedule(TrainConfig(warmup_steps=10))
    phases = [schedule.phase(step, step / 20_000) for step in (0, 4, 9, 10)]
    assert [phase.rate for phase in phases] == pytest.approx([0.1, 0.5, 1, 1])
    assert not any(phase.qat for phase in phases)


@pytest.mark.parametrize("cap", [0, 30, 60, 61, 1000])
def test_the_loss_is_right_for_huge_logits_under_any_cap(cap):
    trainer = Trainer(tiny_config({"model.logit_cap": cap}), World(CPU), Kernels(), 0.2, False)
    trainer.model.embed.detach().mul_(5000)
    (part,) = trainer.passes(random_tokens(8, 17))
    logits = trainer.model(part.inputs, False)
    assert logits.max() > 0.5 * (cap or 1000)
    expected = cross_entropy(logits.flatten(0, 1), part.targets.flatten(), reduction="sum")
    torch.testing.assert_close(trainer.pass_loss(part, Phase(1, 0.9, False, False)), expected)
