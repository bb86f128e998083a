from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy

from bese.errors import BeseError
from model.config import TrainConfig
from model.nn.gpt import GPT
from model.nn.ops import Kernels
from model.train.muon import POLAR_EXPRESS, Muon, orthogonalize
from model.train.optimizers import Replicated, choose_optimizers
from model.train.schedule import Phase
from model.train.trainer import Trainer
from model.world import World
from tests.model.support import (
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


@pytest.mark.slow
@pytest.mark.parametrize(("rows_in_a_pass", "frontier"), [(8, False), (3, False), (8, True)])
def test_steps_equal_the_recipe_written_out(rows_in_a_pass, frontier):
    options = dict.fromkeys(["train.normalize_rows", "train.polar_express"], frontier)
    config = tiny_config(options | {"train.micro_batch_tokens": 16 * rows_in_a_pass})
    trainer = Trainer(config, World(CPU), Kernels(), 0.2, compiled=False)
    plain = GPT(config.model, Kernels())
    for model in (trainer.model, plain):
        model.load(random_model().weights)
    weights = plain.weights
    plain.recurrent = True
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
        loss = trainer.step(
            trainer.passes(batch), Phase(0.5, 0.9, True, False, ema_decay=0.8), number
        )
        plain.zero_grad()
        expected = cross_entropy(plain(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        expected.backward()
        assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.3) > 0.3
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


@pytest.mark.parametrize(
    ("settings", "decays"),
    [({}, (0.2, 0.2)), ({"train.table_decay": 0.4, "train.scalar_decay": 0}, (0.4, 0))],
)
def test_each_role_decays_by_its_own_setting(settings, decays):
    config = tiny_config(settings | {"train.weight_decay": 0.2})
    trainer = Trainer(config, World(CPU), Kernels(), 0.2, compiled=False)
    before = trainer.state()
    trainer.step([], Phase(0.5, 0.9, False, False, decay=0.75), 1)  # no rows, so no gradient
    shrinks = {"wq": 0.022 * 0.2 * 0.75, "embed": 0.035 * decays[0], "q_gain": 0.025 * decays[1]}
    for name, shrink in shrinks.items():
        expected = (1 - 0.5 * shrink) * before[f"weight.{name}"]
        torch.testing.assert_close(trainer.weights[name].detach(), expected, atol=0, rtol=1e-6)


def test_polar_express_brings_singular_values_near_one():
    x = (
        torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0))
        * torch.logspace(0, -1.5, 16)[:, None]
    )
    values = torch.linalg.svdvals(orthogonalize(x, torch.zeros(2, 1, 1).bool(), False, True))
    assert 0.85 < values.min() <= values.max() < 1.15


@pytest.mark.parametrize("cap", [0, 30, 60, 61, 1000])
def test_the_compiled_loss_is_right_for_huge_logits_under_any_cap(cap, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    trainer = Trainer(tiny_config({"model.logit_cap": cap}), World(CPU), Kernels(), 0.2, False)
    trainer.weights["embed"].detach().mul_(5000)
    (part,) = trainer.passes(random_tokens(8, 17))
    logits = trainer.model(part.inputs)
    assert logits.max() > 0.5 * (cap or 1000)
    expected = cross_entropy(logits.flatten(0, 1), part.targets.flatten(), reduction="sum")
    torch.testing.assert_close(trainer.pass_loss(part, Phase(1, 0.9, False, False)), expected / 128)


class Counting(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for weight in group["params"]:
                weight.sub_(weight.grad / group["count"])
                self.state[weight] = {"nothing": None, "kept": 0.5}


def test_state_in_an_optimisers_groups_is_saved_and_what_cannot_be_is_named():
    weight = torch.zeros(2)
    optimizer = Replicated(Counting, [(1.0, {"w": weight})], World(CPU))

    def move():
        weight.zero_().grad = torch.ones(2)
        optimizer.sum_gradients()
        optimizer.step(torch.tensor(1.0), Phase(1.0, 0.9, False, False))
        return -weight[0].item()

    start, first, after_one, second = optimizer.state(), move(), optimizer.state(), move()
    assert (first, second) == (1, 0.5)
    for state, expected in ((after_one, second), (start, first)):
        optimizer.restore(state)
        assert move() == expected
    optimizer.inner.state[weight]["kept"] = [weight]
    with pytest.raises(BeseError, match=r"w\.kept is no tensor"):
        optimizer.state()


def test_a_weight_with_no_optimiser_is_refused(monkeypatch):
    def only_muon(*arguments):
        return {"muon": choose_optimizers(*arguments)["muon"]}

    monkeypatch.setattr("model.train.trainer.choose_optimizers", only_muon)
    with pytest.raises(BeseError, match="embed has 0 optimisers"):
        Trainer(tiny_config(), World(CPU), Kernels(), 0.2, compiled=False)
