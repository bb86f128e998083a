"""One replica of the model with its optimisers and weight average, and one step of them."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from bese.errors import BeseError
from model.config import Config
from model.kernels.compiler import compile_graph
from model.nn import build_network
from model.nn.memory import MOST_LOGITS
from model.nn.network import Network, Sites
from model.nn.ops import Kernels
from model.quant.quantize import fake_quantize
from model.train.dropout import draw_masks, with_dropout
from model.train.loader import NO_TARGET, BatchShare, MicroBatch
from model.train.optimizers import LossScaler, choose_optimizers, named_after, step_optimizers
from model.train.schedule import WHOLE_CONTEXT, Phase
from model.world import World

SAFE_LOGIT = 60  # fp32 holds the exponentials of logits within this, and their sum
Grid = tuple[Tensor, int] | None  # the step and the levels of QAT, in a run that uses it


def qat_sites(model: Network, grid: Grid, qat: Tensor) -> Sites:
    """`qat` is a tensor, so that switching it on needs no other graph."""
    return model.sites(lambda bank: fake_quantize(bank, *grid, qat) if grid else bank)


def summed_loss(model: Network, part: MicroBatch, grid: Grid, qat: Tensor) -> Tensor:
    sites = with_dropout(model, qat_sites(model, grid, qat), part)
    return cross_entropy(model, model(part.inputs, part.context, sites), part.targets)


# The same in two halves, for a micro-batch whose logits would be too many to hold at once.


def hidden_states(model: Network, part: MicroBatch, grid: Grid, qat: Tensor) -> Tensor:
    sites = with_dropout(model, qat_sites(model, grid, qat), part)
    return model.hidden(part.inputs, part.context, sites)


def head_loss(model: Network, x: Tensor, targets: Tensor, grid: Grid, qat: Tensor) -> Tensor:
    return cross_entropy(model, model.head(x, qat_sites(model, grid, qat)), targets)


def cross_entropy(model: Network, logits: Tensor, targets: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        flat = logits.flatten(0, 1), targets.flatten()
        return F.cross_entropy(*flat, ignore_index=NO_TARGET, reduction="sum")
    # This form compiles to one sweep: under a small cap, logits need no search for their
    # maximum, and comparing floats finds the target without leaving the vector registers.
    targeted = logits.where(model.ids == targets[..., None].to(logits.dtype), 0).sum(-1)
    capped = 0 < model.config.logit_cap <= SAFE_LOGIT
    totals = model.kernels.exp(logits).sum(-1).log() if capped else logits.logsumexp(-1)
    return (totals - targeted).where(targets != NO_TARGET, 0).sum()


class Trainer:
    """Every rank holds the same weights after each step."""

    def __init__(
        self, config: Config, world: World, kernels: Kernels, qat_step: float, compiled: bool
    ) -> None:
        self.config, self.world = config.train, world
        self.share = BatchShare(config, world)
        self.model = build_network(config.stepped, kernels)
        if world.rank == 0:
            self.model.initialize(config.train.seed)
        self.model.to(world.device)
        self.weights: dict[str, Tensor] = self.model.weights
        for weight in self.weights.values():
            # The other ranks hold zeros where rank 0 drew, and its own values elsewhere.
            world.all_reduce(weight.detach().mul_(world.rank == 0))
        self.average = {name: weight.detach().clone() for name, weight in self.weights.items()}

        graph: Callable[..., Any] = compile_graph if compiled else lambda function: function
        self.loss, self.hidden = graph(summed_loss), graph(hidden_states)
        self.head_loss = graph(head_loss)
        fp16 = kernels.dtype == torch.float16
        self.scaler = LossScaler(config.train.batch_tokens) if fp16 else None
        grid = torch.tensor(qat_step, device=world.device), config.export.levels
        self.qat_grid = grid if config.train.qat_below > config.train.min_rate else None
        self.switch = {on: torch.tensor(on, device=world.device) for on in (False, True)}
        self.optimizers = choose_optimizers(self.model, config.train, world, compiled)
        movers = Counter(id(each) for one in self.optimizers.values() for each in one.moved())
        for name, weight in self.weights.items():
            if movers[id(weight)] != 1:
                raise BeseError(
                    f"{name} has {movers[id(weight)]} optimisers. Give it one in choose_optimizers."
                )

    def passes(self, batch: Tensor, context: int = WHOLE_CONTEXT) -> list[MicroBatch]:
        return self.share.passes(batch, self.model.kernels.segment_attention, context)

    def pass_loss(self, part: MicroBatch, phase: Phase, backward: bool = True) -> Tensor:
        """The micro-batch's part of the batch's mean loss. It adds to the weights' gradients."""
        model, how = self.model, (self.qat_grid, self.switch[phase.qat])
        model.recurrent = phase.recurrent

        def settled(summed: Tensor) -> Tensor:
            share = summed / self.config.batch_tokens
            if backward:
                (share * self.scaler.scale if self.scaler else share).backward()
            return share.detach()

        pieces = math.ceil(part.inputs.numel() * model.config.vocab_size / MOST_LOGITS)
        if pieces == 1:
            return settled(self.loss(model, part, *how))
        # The head goes forward and back for one piece after another. Nothing is computed twice.
        states = self.hidden(model, part, *how)  # (windows, seq_len, width)
        xs = [x[None].requires_grad_() for x in states.detach().flatten(0, 1).chunk(pieces)]
        pairs = zip(xs, part.targets.flatten().chunk(pieces), strict=True)
        losses = [settled(self.head_loss(model, x, targets[None], *how)) for x, targets in pairs]
        if backward:
            states.backward(torch.cat([x.grad for x in xs], 1).view_as(states))
        return torch.stack(losses).sum()

    def step(self, passes: list[MicroBatch], phase: Phase, number: int) -> Tensor:
        """Queue step `number`, counted from 1. Returns the global batch's mean loss, unread."""
        loss = torch.zeros((), device=self.world.device)
        masks = draw_masks(self.model, self.config, number) if self.config.dropout else None
        for part in passes:
            loss += self.pass_loss(part._replace(masks=masks), phase)
        return self.move(loss, phase, number)

    def move(self, loss: Tensor, phase: Phase, number: int) -> Tensor:
        with torch.no_grad():
            for weight in self.weights.values():
                if weight.grad is None:  # this rank had no rows
                    weight.grad = torch.zeros_like(weight)
            most = self.config.grad_clip
            loss = step_optimizers(self.optimizers, loss, phase, most, self.world, self.scaler)
            # The EMA of the weights, corrected for bias: the start values have no part in it.
            recent = (1 - phase.ema_decay) / (1 - phase.ema_decay**number)
            torch._foreach_lerp_([*self.average.values()], [*self.weights.values()], recent)
        self.model.zero_grad()
        return loss

    def state(self) -> dict[str, Tensor]:
        """A copy on the CPU that any number of ranks can restore. All ranks must call it."""
        kinds = {"weight": self.weights, "average": self.average}
        kinds |= {kind: optimizer.state() for kind, optimizer in self.optimizers.items()}
        kinds |= {"scaler": self.scaler.state()} if self.scaler else {}
        return {
            f"{kind}.{name}": tensor.detach().to("cpu", copy=True)
            for kind, tensors in kinds.items()
            for name, tensor in tensors.items()
        }

    def fits(self, state: dict[str, Tensor]) -> bool:
        """Whether `state` is of this network and these optimisers. Restore it afterwards."""
        # An optimiser makes its buffers in its first step, and a fused one trusts their sizes.
        self.idle_step()
        own, found = (
            {n: (t.shape, t.dtype) for n, t in each.items() if not n.startswith("scaler.")}
            for each in (self.state(), state)
        )
        if not any(name.startswith("adamw.") for name in found):  # fp16 has skipped every step
            own = {name: each for name, each in own.items() if not name.startswith("adamw.")}
        more = {name.partition(".")[0] for name in found.keys() - own.keys()}
        return own.items() <= found.items() and more <= self.optimizers.keys()

    def idle_step(self) -> None:
        """Runs the optimisers once, with no gradient and a learning rate of 0."""
        self.move(torch.zeros((), device=self.world.device), Phase(0.0, 0.9, False, False), 1)

    def restore(self, state: dict[str, Tensor]) -> None:
        for kind, tensors in (("weight", self.weights), ("average", self.average)):
            for name, tensor in tensors.items():
                tensor.detach().copy_(state[f"{kind}.{name}"])
        for kind, optimizer in self.optimizers.items():
            optimizer.restore(named_after(kind, state))
        if self.scaler:
            self.scaler.restore(named_after("scaler", state))
