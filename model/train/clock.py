"""The training clock, and reading a step's loss without leaving the device idle."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from model.world import World

HICCUP_SECONDS = 0.25


class Clock:
    """Counts training time, and knows how much to hold back so that the cap is not passed."""

    def __init__(
        self, world: World, cap: float, spent: float, step_guess: float, wrap_up: float
    ) -> None:
        """`wrap_up` is the time to keep for work on training data after the last step."""
        self.world, self.cap, self.wrap_up = world, cap, wrap_up
        self.last_check = 0.0  # seconds for judging the last weights on held-out text, if need be
        # A GPU is kept one step ahead of the host, so that it always has work queued.
        self.in_flight = int(world.on_gpu)
        self.recent_steps = deque([step_guess], maxlen=50)
        self.last_lap = spent
        self.origin = time.perf_counter() - spent

    def seconds(self) -> float:
        return time.perf_counter() - self.origin

    def read(self, stop: bool = False, lap: bool = False) -> tuple[float, bool]:
        """The slowest rank's time, and whether any rank asks to stop. `lap`: a step has ended."""
        seconds, stopping = self.world.largest(self.seconds(), stop)
        if lap:
            self.recent_steps.append(seconds - self.last_lap)
        self.last_lap = seconds
        return seconds, bool(stopping)

    def reserve(self) -> float:
        """Time for the queued work, for a next step twice as slow as any of late, and a hiccup."""
        steps = (self.in_flight + 2) * max(self.recent_steps)
        return steps + self.wrap_up + self.last_check + min(HICCUP_SECONDS, self.cap / 20)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.world.synchronize()
        spent, _ = self.read()
        yield
        self.read()  # the ranks start again together
        self.last_lap = spent
        self.origin = time.perf_counter() - spent


class PendingLoss:
    """A loss on its way to the host. Reading it waits for its own step, not for later ones."""

    def __init__(self, loss: Tensor) -> None:
        self.value = loss.to("cpu", non_blocking=True)
        self.arrived = torch.cuda.current_stream().record_event() if loss.is_cuda else None

    def read(self) -> float:
        if self.arrived is not None:
            self.arrived.synchronize()
        return self.value.item()
