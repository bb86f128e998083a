"""Measuring, on training tokens, what GPTQ needs to know of each large weight."""

import math
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from model.config import Config
from model.export.gptq import Calibration
from model.nn.gpt import FOLDED_SCALES, GPT, TABLE_NAMES
from model.train.clock import HICCUP_SECONDS, Clock
from model.train.loader import ShardLoader
from model.world import World


def add_moment(total: Tensor, x: Tensor) -> None:
    """total += x'x. TF32 holds bf16 exactly, and is several times as fast as fp32."""
    matmul, exact = torch.backends.cuda.matmul, x.float()
    before, matmul.allow_tf32 = matmul.allow_tf32, x.dtype == torch.bfloat16
    total.addmm_(exact.T, exact)
    matmul.allow_tf32 = before


class Calibrator:
    def __init__(self, model: GPT, world: World) -> None:
        self.model, self.world = model, world
        self.sums: Calibration = {"tokens": model.embed.new_zeros(())}
        banks = {"qkv": model.wq, "wo": model.wo, "w_up": model.w_up, "w_down": model.w_down}
        for site, bank in (banks | {"head": model.embed[None]}).items():
            layers, outputs, inputs = bank.shape
            outputs += 2 * model.wk.shape[1] * (site == "qkv")
            self.sums[f"{site}.inputs"] = bank.new_zeros(layers, inputs, inputs)
            self.sums[f"{site}.outputs"] = bank.new_zeros(layers, outputs)
        for name, table in model.named_parameters():
            if name in TABLE_NAMES:
                self.sums[f"{name}.lookups"] = table.new_zeros(len(table))

    def watch(self, site: str, layer: int, use: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        output, seen = use(x), x.detach().flatten(0, 1)

        def record(gradient: Tensor) -> None:
            squares = gradient.flatten(0, 1).float().square()
            if site in TABLE_NAMES:
                self.sums[f"{site}.lookups"].index_add_(0, seen, squares.mean(1))
            else:
                self.sums[f"{site}.outputs"][layer] += squares.sum(0)
                add_moment(self.sums[f"{site}.inputs"][layer], seen)

        output.register_hook(record)
        return output

    def add(self, tokens: Tensor, recurrent: bool) -> None:
        model = self.model
        sites = {key: partial(self.watch, *key, use) for key, use in model.sites().items()}
        logits = model(tokens[:, :-1], recurrent, sites=sites)
        loss = cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum")
        # Every site lies on the way to a table, so the matrices' own gradients can be skipped.
        torch.autograd.grad(loss, [w for n, w in model.named_parameters() if n in TABLE_NAMES])
        self.sums["tokens"] += tokens[:, 1:].numel()

    def total(self) -> Calibration:
        """The sums over all ranks, by the names of the weights."""
        sums = {name: self.world.add_up(tensor).cpu() for name, tensor in self.sums.items()}
        sizes = [bank.shape[1] for bank in (self.model.wq, self.model.wk, self.model.wv)]
        for name, part in zip(
            ("wq", "wk", "wv"), sums.pop("qkv.outputs").split(sizes, 1), strict=True
        ):
            sums[f"{name}.outputs"] = part
        for name, scale in FOLDED_SCALES.items():  # the sites gave the scaled output's gradient
            squares = getattr(self.model, scale).detach().cpu().square()
            sums[f"{name}.outputs"] = squares * sums[f"{name}.outputs"]
        sums["wq.inputs"] = sums.pop("qkv.inputs")
        sums["embed.inputs"], sums["embed.outputs"] = (
            sums.pop("head.inputs")[0],
            sums.pop("head.outputs")[0],
        )
        return sums


class CalibrationPlan:
    """Which rows GPTQ measures, and how long that takes."""

    def __init__(self, config: Config, model: GPT, loader: ShardLoader, world: World) -> None:
        self.model, self.loader, self.world = model, loader, world
        self.wanted = config.train.calibration_tokens
        # Uncompiled passes keep more activations than training's do, so they are half as large.
        most = min(config.train.micro_batch_tokens // 2, config.train.batch_tokens // world.size)
        self.rows = world.rows_per_pass(min(most, self.wanted // world.size), loader.length)
        self.passes = math.ceil(self.wanted / (self.rows * loader.length * world.size))
        self.pass_seconds = 0.0

    def rehearse(self, recurrent: bool, limit: float) -> float:
        """Time a pass on made-up tokens. Returns the seconds to keep: `limit`, or one pass."""
        shape = (self.rows, self.loader.length + 1)
        made_up = torch.zeros(shape, dtype=torch.int64, device=self.world.device)
        for _ in range(2):  # the first may compile
            began = time.perf_counter()
            calibrator = Calibrator(self.model, self.world)
            calibrator.add(made_up, recurrent)
            calibrator.total()
        (self.pass_seconds,) = self.world.largest(time.perf_counter() - began)
        return max(self.pass_seconds, min(limit, self.passes * self.pass_seconds))

    def run(self, step: int, recurrent: bool, clock: Clock) -> Calibration:
        """On the rows that would have been trained on next. Stops early rather than be late."""
        calibrator, loader, world = Calibrator(self.model, self.world), self.loader, self.world
        for done in range(self.passes):
            world.synchronize()
            if done and 0 < clock.cap < clock.read()[0] + 2 * self.pass_seconds + HICCUP_SECONDS:
                break
            first = step * loader.batch_windows + (done * world.size + world.rank) * self.rows
            calibrator.add(world.send(loader.windows(range(first, first + self.rows))), recurrent)
        return calibrator.total()
