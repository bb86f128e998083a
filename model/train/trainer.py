"""One replica of the model with its optimisers and weight average, and one step of them."""

import math
from functools import partial

import torch
from torch import Tensor

from model.config import Config
from model.export.quantize import fake_quantize
from model.nn.gpt import GPT, MATRIX_NAMES, TABLE_NAMES
from model.nn.kernels import Kernels, compile_graph
from model.train.muon import Muon, orthogonalize
from model.train.passes import NO_TARGET, BatchShare, Pass
from model.train.schedule import Phase
from model.world import World


def summed_loss(
    model: GPT, part: Pass, recurrent: bool, grid: tuple[Tensor, int] | None, qat: Tensor
) -> Tensor:
    """`grid` is the step and the levels of QAT, or None in a run that never uses it."""
    sites = model.sites(lambda bank: fake_quantize(bank, *grid, qat) if grid else bank)
    logits = model(part.inputs, recurrent, sites=sites, segments=part.segments)
    # Cross-entropy that compiles to one sweep: capped logits need no search for their maximum,
    # and comparing floats finds the target without leaving the vector registers.
    ids = torch.arange(logits.shape[-1], dtype=logits.dtype, device=logits.device)
    targeted = logits.where(ids == part.targets[..., None].to(logits.dtype), 0).sum(-1)
    return (logits.exp().sum(-1).log() - targeted).where(part.targets != NO_TARGET, 0).sum()


class Trainer:
    def __init__(
        self, config: Config, world: World, kernels: Kernels, qat_step: float, compiled: bool
    ) -> None:
        self.config, self.world = config.train, world
        self.share = BatchShare(config, world)
        self.model = GPT(config.model, kernels)
        if world.rank == 0:
            self.model.initialize(config.train.seed)
        self.model.to(world.device)
        self.weights: dict[str, Tensor] = dict(self.model.named_parameters())
        for weight in self.weights.values():
            # The other ranks hold zeros where rank 0 drew, and its own values elsewhere.
            world.add_up(weight.detach().mul_(world.rank == 0))
        self.average = {name: weight.detach().clone() for name, weight in self.weights.items()}

        self.loss = compile_graph(summed_loss) if compiled else summed_loss
        grid = torch.tensor(qat_step, device=world.device), config.export.levels
        self.qat_grid = grid if config.train.qat_below > config.train.min_rate else None
        self.switch = {on: torch.tensor(on, device=world.device) for on in (False, True)}

        banks = [self.weights[name] for name in MATRIX_NAMES]
        orthogonalizer = partial(
            compile_graph(orthogonalize) if compiled else orthogonalize,
            normalize_rows=config.train.normalize_rows,
            polar_express=config.train.polar_express,
        )
        self.muon = Muon(banks, world, kernels.dtype, orthogonalizer)
        self.others = {name: w for name, w in self.weights.items() if name not in MATRIX_NAMES}
        tables = [w for name, w in self.others.items() if name in TABLE_NAMES]
        scalars = [w for name, w in self.others.items() if name not in TABLE_NAMES]
        self.adamw = torch.optim.AdamW(
            [
                {"params": tables, "full_lr": self.config.table_lr},
                {"params": scalars, "full_lr": self.config.scalar_lr},
            ],
            betas=(0.9, self.config.adam_beta2),
            weight_decay=self.config.weight_decay,
            fused=True,
        )
        for weight in self.others.values():  # now, so that `state` has one form at every step
            self.adamw.state[weight] = {
                "step": weight.new_zeros(()),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def passes(self, batch: Tensor) -> list[Pass]:
        return self.share.passes(batch, self.model.kernels.segment_attention)

    def pass_loss(self, part: Pass, phase: Phase) -> Tensor:
        return self.loss(self.model, part, phase.recurrent, self.qat_grid, self.switch[phase.qat])

    def step(self, passes: list[Pass], phase: Phase, number: int) -> Tensor:
        """Queue step `number`, counted from 1. Returns the global batch's mean loss, unread."""
        loss = torch.zeros((), device=self.world.device)
        for part in passes:
            share = self.pass_loss(part, phase) / self.config.batch_tokens
            share.backward()
            loss += share.detach()
        with torch.no_grad():
            loss = self.update(loss, phase)
            # This weight gives the bias-corrected average: the start values have no part in it.
            decay = self.config.ema_decay
            recent = (1 - decay) / (1 - decay**number)
            torch._foreach_lerp_([*self.average.values()], [*self.weights.values()], recent)
        self.model.zero_grad()
        return loss

    def update(self, loss: Tensor, phase: Phase) -> Tensor:
        """Sum gradients over the ranks, clip the sum, and move the weights."""
        for weight in self.weights.values():
            if weight.grad is None:  # this rank had no rows
                weight.grad = torch.zeros_like(weight)
        others = [*self.others.values()]
        self.muon.start_reducing()
        flat = torch.cat([weight.grad.flatten() for weight in others])  # type: ignore[union-attr]
        flat = self.world.add_up(torch.cat([flat, torch.stack([self.muon.squared_norm(), loss])]))
        gradients, norm, loss = flat[:-2], flat[-2], flat[-1]
        norm = (norm + gradients.square().sum()).sqrt()
        clip = ((self.config.grad_clip or math.inf) / (norm + 1e-6)).clamp(max=1)

        self.muon.start_updates(clip, phase.momentum)
        parts = gradients.mul_(clip).split([weight.numel() for weight in others])
        for weight, part in zip(others, parts, strict=True):
            weight.grad = part.view_as(weight)
        for group in self.adamw.param_groups:
            group["lr"] = phase.rate * group["full_lr"]
        self.adamw.step()
        self.muon.apply_updates(phase.rate * self.config.matrix_lr, self.config.weight_decay)
        return loss.where(norm.isfinite(), math.nan)  # a broken gradient is a broken step

    def replicated_state(self) -> dict[str, Tensor]:
        state = {f"weight.{name}": weight.detach() for name, weight in self.weights.items()}
        state |= {f"average.{name}": weight for name, weight in self.average.items()}
        for name, weight in self.others.items():
            state |= {f"adamw.{name}.{key}": v for key, v in self.adamw.state[weight].items()}
        return state

    def state(self) -> dict[str, Tensor]:
        """A copy on the CPU that any number of ranks can restore. All ranks must call it."""
        state = self.replicated_state()
        state |= {f"muon.{i}": group.whole_momentum() for i, group in enumerate(self.muon.groups)}
        return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.replicated_state().items():
            tensor.copy_(state[name])
        for i, group in enumerate(self.muon.groups):
            group.load_momentum(state[f"muon.{i}"])
