"""The training loop, and all else that is on its clock."""

import math
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from bese.errors import BeseError
from model.kernels.choose import plain_kernels
from model.nn import build_network
from model.nn.ngram import NgramTable
from model.quant.calibration import Calibration
from model.quant.modelfile import TrainedModel
from model.settings import apply_settings
from model.train.checkpoint import CHECKPOINT_FORMAT, Checkpoint, CheckpointManager, other_code
from model.train.early_stopping import EarlyStopping, tokens_to_hold_out
from model.train.init_from import other_settings
from model.train.loader import ShardLoader, TokenRing
from model.train.log import quoted
from model.train.measuring import MEASURING_SHARE, TRIPLE_BYTES, CalibrationPlan, count_ngrams
from model.train.optimizers import named_after
from model.train.schedule import Clock, Phase, Position, Schedule
from model.train.setup import Setup
from model.train.signals import on_stop_signals
from model.train.trainer import Trainer
from model.world import enough_memory

with_memory_advice = enough_memory("train.micro_batch_tokens")


class Training:
    """A run's state between its first step and its last. All ranks must make each call."""

    @with_memory_advice
    def __init__(
        self, setup: Setup, saved: Checkpoint | None = None, start: TrainedModel | None = None
    ) -> None:
        """It goes on from `saved`, or else begins with the weights of `start` or random ones."""
        config, world, ring = setup.config, setup.world, TokenRing(setup.data.train)
        self.setup, self.log = setup, setup.log
        split = apply_settings(config, {"train.micro_batch_tokens": setup.micro_batch_tokens})
        kernels = setup.selection.kernels
        self.trainer = Trainer(split, world, kernels, setup.size.step, setup.compiled)
        self.at = Position(spans_shrink=True, held_tokens=tokens_to_hold_out(config, ring.size))
        self.ngrams = NgramTable.empty(config.model.vocab_size)
        self.calibration: Calibration = {}
        if saved:
            self.restore(saved)
        elif start:
            self.start_from(start)
        self.at.precision = setup.precision

        held = ring.split_off(self.at.held_tokens)
        self.loader, self.early_stopping = ShardLoader(ring, config, world), None
        if held.size:
            best = named_after("best", saved.state) if saved else {}
            self.early_stopping = EarlyStopping(config, self.trainer, held, ring.size, best)
        # Weights that have learned with recurrence would be undone by steps without it.
        train = replace(config.train, recurrence_from=0.0) if self.at.recurrent else config.train
        self.schedule = Schedule(train if self.at.spans_shrink else replace(train, span_share=1e6))
        calibrated = self.trainer.model
        if self.trainer.scaler:  # in fp16, one overflow would spoil the Hessians
            calibrated = build_network(config.stepped, plain_kernels(world.device, torch.float32))
        self.calibration_plan = CalibrationPlan(
            config, calibrated.to(world.device), self.loader, world
        )
        self.step_seconds = self.calibration_seconds = 0.0  # as far as `warm_up` can tell
        self.unread: deque[tuple[int, Phase, PendingLoss]] = deque()

    @with_memory_advice
    def train(self, checkpoints: CheckpointManager) -> Checkpoint:
        """Returns the last checkpoint. At a stop signal, it writes one and exits."""
        at, world = self.at, self.setup.world
        signals: list[int] = []  # collected, so that the ranks stop together between two steps
        with on_stop_signals(signals.append):
            clock = self.start_clock()
            if at.step:  # the steps may be slower here than where the run began
                if self.early_stopping and at.best_step:
                    clock.last_check = self.early_stopping.seconds(clock)
                at.progress = self.schedule.progress(at, clock.reserve())
            else:
                self.count_ngrams(clock)
            self.steps(self.schedule, clock, checkpoints, signals)
            if at.progress == 1:
                self.wrap_up(clock)
            with self.off_the_clock(clock):
                last = self.save(checkpoints)
            self.log.steps_ended()
            number, unsaved = map(int, world.largest(max(signals, default=0), checkpoints.outdated))
            # Finished training that no file holds goes on to its export, whatever was signalled.
            if number and not (unsaved and at.progress == 1):
                advice = checkpoints.advice("Add --resume to the command to go on.")
                self.log.line(f"stopped after step {at.step}. {advice}")
                world.gather(None)  # no rank leaves before rank 0 has said so
                sys.exit(128 + number)
        return last

    def steps(
        self,
        schedule: Schedule,
        clock: Clock,
        checkpoints: CheckpointManager | None = None,
        signals: Sequence[int] = (),
    ) -> None:
        """Until progress is 1, or until a rank has had a signal."""
        config, at, trainer = schedule.config, self.at, self.trainer
        batches, stopping = self.loader.batches(at.step), False
        self.log.last_row_seconds = at.seconds
        while at.progress < 1 and not stopping:
            phase = schedule.begin_step(at)
            loss = trainer.step(trainer.passes(next(batches), phase.context), phase, at.step)
            self.unread.append((at.step, phase, PendingLoss(loss)))
            self.log_losses(clock, leave=clock.in_flight)
            if trainer.scaler and trainer.scaler.skipped:
                scale = trainer.scaler.scale
                self.log.line(f"skipped step {at.step}, which overflowed. loss_scale:{scale:g}")
            if self.early_stopping:
                self.early_stopping.after_step(at, clock)

            at.seconds, stopping = clock.read(stop=bool(signals), lap=True)
            at.progress = schedule.progress(at, clock.reserve())
            if at.progress < 1 and is_due(at.step, config.val_every):
                with self.off_the_clock(clock):
                    self.validate()
            if at.progress < 1 and is_due(at.step, config.checkpoint_every) and checkpoints:
                with self.off_the_clock(clock):
                    self.save(checkpoints)
        self.log_losses(clock, leave=0)

    def log_losses(self, clock: Clock, leave: int) -> None:
        """Of the steps that have ended, but for the last `leave`, which may still be running."""
        while len(self.unread) > leave:
            step, phase, pending = self.unread.popleft()
            loss = pending.read()
            if not math.isfinite(loss):
                fp16 = " in fp16, which train.precision=fp32 may mend" * bool(self.trainer.scaler)
                raise diverged(f"the loss or its gradient is not finite at step {step}{fp16}")
            self.log.step(step, loss, clock.seconds(), self.at.progress, phase)

    @contextmanager
    def off_the_clock(self, clock: Clock) -> Iterator[None]:
        self.log_losses(clock, leave=0)
        with clock.paused():
            self.at.seconds = clock.last_lap
            yield

    @with_memory_advice
    def warm_up(self) -> None:
        """Compiles every phase on made-up tokens, times it, and undoes it."""
        setup, trainer, world = self.setup, self.trainer, self.setup.world
        cap, vocab = setup.config.train.max_seconds, setup.config.model.vocab_size
        if not (setup.compiled or cap or world.on_gpu):  # nothing to build, and nothing to time
            return
        before, length = trainer.state(), self.loader.length + 1
        made_up = torch.arange(len(self.loader.my_windows) * length).view(-1, length) % vocab
        passes = trainer.passes(made_up)
        one_of_each = list({len(part.inputs): part for part in passes}.values())
        states = self.schedule.recurrence_states()
        if trainer.scaler:  # the steps below may be skipped, and the optimisers must compile too
            trainer.idle_step()
        for recurrent in [*states, states[-1]]:  # the last round, already compiled, is timed
            world.synchronize()
            began = time.perf_counter()
            trainer.step(one_of_each, Phase(0.0, 0.9, recurrent, qat=True), 1)
        world.synchronize()
        seconds = (time.perf_counter() - began) * max(1, len(passes)) / max(1, len(one_of_each))
        (self.step_seconds,) = world.largest(seconds)
        trainer.state()  # fails now, and not after training, if an optimiser's cannot be saved
        trainer.restore(before)
        if setup.config.export.method != "nearest":
            allowed = MEASURING_SHARE * cap
            self.calibration_seconds = self.calibration_plan.time_needed(states[-1], allowed)
        if not self.at.step and 0 < cap * (1 - 4 * MEASURING_SHARE) < self.start_clock().reserve():
            raise BeseError(
                f"train.max_seconds is {cap:g}, too short for steps of about "
                f"{self.step_seconds:.2f} s. Raise it, set it to 0 for no cap, or lower "
                "train.batch_tokens."
            )

    def start_clock(self) -> Clock:
        world, cap = self.setup.world, self.setup.config.train.max_seconds
        return Clock(world, cap, self.at.seconds, self.step_seconds, self.calibration_seconds)

    def count_ngrams(self, clock: Clock) -> None:
        config, world = self.setup.config, self.setup.world
        ring, limit = self.loader.ring, self.at.seconds + (MEASURING_SHARE * clock.cap or math.inf)
        triples = min(ring.size, config.train.ngram_tokens, config.model.vocab_size**3)
        fits = TRIPLE_BYTES * triples < world.free_memory()
        device = world.device if fits else torch.device("cpu")
        self.ngrams = world.on_first(
            lambda: count_ngrams(ring, config, device, lambda: clock.seconds() < limit)
        )
        self.at.seconds = self.at.setup_seconds = clock.read()[0]

    def wrap_up(self, clock: Clock) -> None:
        """Settles which weights are exported, and calibrates them."""
        if self.early_stopping:
            self.early_stopping.settle(self.at)
        if self.setup.config.export.method != "nearest":
            self.calibration_plan.model.load(self.trainer.average)
            self.calibration = self.calibration_plan.run(self.at.step, self.at.recurrent, clock)
            self.log.line(f"calibration_tokens:{self.calibration['tokens']:.0f}")

    def validate(self) -> None:
        setup, weights = self.setup, {n: w.detach().cpu() for n, w in self.trainer.weights.items()}
        parts = self.at.recurrent, weights, self.ngrams, setup.data.tokenizer
        predictor = setup.predictor(TrainedModel(setup.config.model, setup.config.eval, *parts))
        self.log.validation(self.at.step, self.at.seconds, setup.scorer.plain(predictor))

    def checkpoint(self) -> Checkpoint:
        state, fingerprint = self.trainer.state(), self.setup.data.fingerprint
        best = self.early_stopping.weights if self.early_stopping else {}
        state |= {f"best.{name}": weight.cpu() for name, weight in best.items()}
        return Checkpoint(self.at, fingerprint, state, self.ngrams, self.calibration)

    def save(self, checkpoints: CheckpointManager) -> Checkpoint:
        checkpoint = self.checkpoint()
        self.setup.world.on_first(lambda: checkpoints.save(checkpoint))
        return checkpoint

    def restore(self, saved: Checkpoint) -> None:
        path = self.setup.folder.checkpoint
        state = {name: each for name, each in saved.state.items() if not name.startswith("best.")}
        if not self.trainer.fits(state):
            raise other_code(path, "its state is another")
        with CHECKPOINT_FORMAT.reading(str(path)):
            self.trainer.restore(state)
        self.at, self.ngrams = replace(saved.position), saved.ngrams
        self.log.line(f"resumed after step {self.at.step}")

    def start_from(self, start: TrainedModel) -> None:
        """`train.init_from`. The log gives the score that the run starts with."""
        config, log = self.setup.config, self.log
        self.trainer.model.load(start.weights)
        self.at.recurrent = start.recurrent
        as_ours = replace(start, config=config.model, scoring=config.eval)
        score = self.setup.scorer.plain(self.setup.predictor(as_ours))
        log.line(f"init_from:{quoted(config.train.init_from)}")
        log.line(f"start_loss:{score.loss:.4f} start_bpb:{score.bpb:.4f}{log.mark}")
        for change in other_settings(start.config, config.model).values():
            log.line(f"warning: it does not start as that model scores: {change}")
        log.line("warning: it starts from another run, so its training time is not the whole")


class PendingLoss:
    """A loss on its way to the host. Reading it waits for its own step, not for later ones."""

    def __init__(self, loss: Tensor) -> None:
        self.value = loss.to("cpu", non_blocking=True)
        self.arrived = torch.cuda.current_stream().record_event() if loss.is_cuda else None

    def read(self) -> float:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.value.item()


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def diverged(sign: str) -> BeseError:
    return BeseError(
        f"training diverged: {sign}. Lower train.matrix_lr, train.table_lr or train.scalar_lr, "
        "and start a new run with another --out."
    )
