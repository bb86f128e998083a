"""Early stopping: where a run reads its text more than once, it exports its best weights.

They are judged on pieces of the training text that no step sees, never on the validation text.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from model.config import Config
from model.train.dropout import draw_masks
from model.train.loader import ShardLoader, TokenRing
from model.train.schedule import Clock, Phase, Position
from model.train.trainer import Trainer

ENOUGH_TOKENS = 4096  # to compare two sets of weights on the same text
CHECK_SPACING = 1.1  # each check comes after so many times the steps of the one before
MARGIN = 0.01  # nats a token by which earlier weights must beat the last, to be more than noise


def tokens_to_hold_out(config: Config, size: int) -> int:
    """0 if the run cannot get through its text."""
    train = config.train
    wanted = min(int(train.held_out_share * size), max(ENOUGH_TOKENS, train.batch_tokens))
    return wanted if train.iterations * train.batch_tokens > size else 0


class EarlyStopping:
    """All ranks must make each call. The run's `Position` has the step and loss of `weights`."""

    def __init__(
        self,
        config: Config,
        trainer: Trainer,
        held: TokenRing,
        epoch_tokens: int,
        weights: dict[str, Tensor],
    ) -> None:
        self.trainer, self.weights, batch = trainer, weights, config.train.batch_tokens
        self.batches, self.epoch_steps = math.ceil(held.size / batch), epoch_tokens / batch
        in_order = replace(config, train=replace(config.train, shuffle=False))
        self.loader = ShardLoader(held, in_order, trainer.world)

    def loss(self, recurrent: bool) -> float:
        """Of the averaged weights, by the graph of a step, so that nothing new is compiled."""
        trainer, phase = self.trainer, Phase(0.0, 0.0, recurrent, qat=False)
        own = {name: weight.detach().clone() for name, weight in trainer.weights.items()}
        trainer.model.load(trainer.average)
        total = torch.zeros((), device=trainer.world.device)
        dropout = trainer.config.dropout  # whose graph takes masks, so these drop nothing
        masks = draw_masks(trainer.model, trainer.config, 0).fill_(1) if dropout else None
        for number in range(self.batches):
            for part in trainer.passes(self.loader.batch(number)):
                total += trainer.pass_loss(part._replace(masks=masks), phase, backward=False)
        trainer.model.load(own)
        return trainer.world.all_reduce(total).item() / self.batches

    def seconds(self, clock: Clock) -> float:
        """For one `loss`. A forward pass is a third of a step."""
        return self.batches * min(clock.recent_steps) / 2

    def after_step(self, at: Position, clock: Clock) -> None:
        before, now = (int(math.log(max(1, n), CHECK_SPACING)) for n in (at.step - 1, at.step))
        due = at.step >= self.epoch_steps and (now > before or not at.best_step)
        if not due or 0 < clock.cap < at.seconds + 2 * self.seconds(clock) + clock.reserve():
            return
        clock.last_check, loss = self.seconds(clock), self.loss(at.recurrent)
        if not at.best_step or loss < at.best_loss:
            at.best_step, at.best_loss, at.best_recurrent = at.step, loss, at.recurrent
            self.weights = {name: each.clone() for name, each in self.trainer.average.items()}

    def settle(self, at: Position) -> None:
        """After the last step, puts the best weights in the average's place if they are earlier."""
        if at.best_step and at.best_loss < self.loss(at.recurrent) - MARGIN:
            at.recurrent = at.best_recurrent
            for name, average in self.trainer.average.items():
                average.copy_(self.weights[name])
        else:
            at.best_step = 0
        self.weights = {}
