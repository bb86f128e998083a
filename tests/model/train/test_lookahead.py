"""EMA-Nesterov."""

from dataclasses import replace

import pytest
import torch

from model.config import TrainConfig
from model.nn.kernels import Kernels
from model.train.schedule import Phase, Schedule
from model.train.trainer import Trainer
from model.world import World
from tests.model.support import CPU, random_model, random_tokens, tiny_config

STEP = Phase(0.5, 0.9, False, False)


def trainer_with(lookahead):
    config = tiny_config({"train.lookahead": lookahead})
    trainer = Trainer(config, World(CPU), Kernels(torch.float64), 0.2, compiled=False)
    trainer.model.load_state_dict(random_model().weights)
    return trainer


def test_it_follows_the_rate_through_the_middle_of_training():
    schedule = Schedule(TrainConfig(iterations=100, lookahead=0.6))
    found = [schedule.phase(step, step / 100).lookahead for step in (14, 15, 50, 74, 75)]
    assert found == pytest.approx([0, 0.6 * 0.85, 0.6 * 0.5, 0.6 * 0.26, 0])


def test_steps_equal_the_rule_written_out():
    ours, twin = trainer_with(0.6), trainer_with(0.0)
    mean_change = dict.fromkeys(twin.weights, 0)
    for number, share in enumerate([0, 0.6, 0.3, 0.6], 1):
        passes = ours.passes(random_tokens(8, 17, seed=number))
        ours.step(passes, replace(STEP, lookahead=share), number)
        before = {name: weight.detach().clone() for name, weight in twin.weights.items()}
        for name, weight in twin.weights.items():
            weight.detach().add_(share * mean_change[name])
        twin.step(passes, STEP, number)
        for name, weight in twin.weights.items():
            mean_change[name] = 0.99 * mean_change[name] + 0.01 * (weight.detach() - before[name])
    torch.testing.assert_close(ours.weights, twin.weights, atol=1e-8, rtol=0)


def test_only_a_run_that_uses_it_stores_it():
    with_it, without = trainer_with(0.6), trainer_with(0.0)
    assert with_it.fits(with_it.state()) and not without.fits(with_it.state())
    assert "trail.wq" in with_it.state().keys() - without.state().keys()
