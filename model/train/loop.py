"""The training loop."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from bese.errors import BeseError
from model.train.clock import Clock, PendingLoss
from model.train.loader import ShardLoader
from model.train.runlog import RunLog
from model.train.schedule import Phase, Position, Schedule
from model.train.trainer import Trainer


def warm_up(trainer: Trainer, loader: ShardLoader, schedule: Schedule) -> float:
    """Compile every phase on made-up tokens, then undo it. Returns a guess at the slowest step."""
    world, start = trainer.world, trainer.state()
    made_up = torch.arange(len(loader.my_windows) * (loader.length + 1))
    passes = trainer.passes(made_up.view(-1, loader.length + 1) % trainer.model.config.vocab_size)
    one_of_each = list({len(part.inputs): part for part in passes}.values())
    states = schedule.recurrence_states()
    for recurrent in [*states, states[-1]]:  # the last round, already compiled, is the timed one
        world.synchronize()
        began = time.perf_counter()
        trainer.step(one_of_each, Phase(0.0, 0.9, recurrent, qat=True), 1)
    world.synchronize()
    guess = (time.perf_counter() - began) * max(1, len(passes)) / max(1, len(one_of_each))
    trainer.state()  # now, and not after training, if an optimiser's cannot be saved
    trainer.restore(start)
    return world.largest(guess)[0]


def diverged(sign: str) -> BeseError:
    return BeseError(
        f"training diverged: {sign}. Lower train.matrix_lr, train.table_lr or train.scalar_lr, "
        "and start a new run with another --out."
    )


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@dataclass
class TrainingLoop:
    trainer: Trainer
    loader: ShardLoader
    schedule: Schedule
    clock: Clock
    position: Position
    log: RunLog
    after_step: Callable[[], None]
    validate: Callable[[], None]
    wrap_up: Callable[[], None]
    save_checkpoint: Callable[[], None]
    unread: deque[tuple[int, Phase, PendingLoss]] = field(default_factory=deque)

    def run(self, signals: list[int]) -> None:
        """Train until progress is 1, or until a rank gets a signal. Ends with a checkpoint."""
        config, clock, at = self.schedule.config, self.clock, self.position
        batches = self.loader.batches(at.step)
        stopping = False
        while at.progress < 1 and not stopping:
            phase = self.schedule.begin_step(at)
            passes = self.trainer.passes(next(batches), phase.context)
            loss = self.trainer.step(passes, phase, at.step)
            self.unread.append((at.step, phase, PendingLoss(loss)))
            self.report(leave=clock.in_flight)
            self.after_step()

            at.seconds, stopping = clock.read(stop=bool(signals), lap=True)
            at.progress = self.schedule.progress(at, clock.reserve())
            if at.progress < 1 and is_due(at.step, config.val_every):
                self.off_the_clock(self.validate)
            if at.progress < 1 and is_due(at.step, config.checkpoint_every):
                self.off_the_clock(self.save_checkpoint)
        if at.progress == 1:
            self.report(leave=0)
            self.wrap_up()
        self.off_the_clock(self.save_checkpoint)

    def report(self, leave: int) -> None:
        """Log the steps that have ended, but for the last `leave`, which may still be running."""
        while len(self.unread) > leave:
            step, phase, pending = self.unread.popleft()
            loss = pending.read()
            if not math.isfinite(loss):
                raise diverged(f"the loss or its gradient is not finite at step {step}")
            self.log.step(step, loss, self.clock.seconds(), self.position.progress, phase)

    def off_the_clock(self, action: Callable[[], None]) -> None:
        self.report(leave=0)
        with self.clock.paused():
            self.position.seconds = self.clock.last_lap
            action()
