"""Fitting a run to its machine: the split that the memory allows, and the steps to expect."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from bese.errors import BeseError
from model.config import Config
from model.eval.predictor import scoring_bytes
from model.nn import token_flops
from model.nn.memory import USABLE_SHARE, Footprint, rows_that_fit
from model.settings import apply_settings
from model.train.loader import BatchShare
from model.world import World

FEW_STEPS = 300  # fewer than these train no model of its size


def fit_to_memory(
    config: Config, world: World, dtype: torch.dtype, compiled: bool, masked: bool
) -> Config:
    """With micro-batches that fit. It refuses a run of which some stage could not take one row.

    Calibration and scoring size their own passes, by the same figures. All ranks must call it.
    """
    model, scoring, window = config.stepped, config.eval, config.stepped.seq_len
    free, training = world.least_free_memory(), Footprint(model, dtype, masked and config.segmented)
    # Without bf16, all but the steps is in fp32.
    later = replace(training, dtype=dtype if dtype == torch.bfloat16 else torch.float32)
    # Where a long row is cut, a micro-batch has a spare window, and sees the window before it.
    long_rows = config.row_windows > 1
    step = partial(training.step, keys=window * (1 + long_rows), compiled=compiled)

    def require(stage: str, need: Callable[[int], int], settings: str, beside: int = 0) -> None:
        if not rows_that_fit(need, 1, free - beside):
            least = (need(1) / USABLE_SHARE + beside) / 2**30
            raise BeseError(
                f"{stage} needs about {least:.1f} GiB of GPU memory for a single row, and "
                f"{free / 2**30:.1f} GiB are free. Lower {settings}, model.width or model.layers."
            )

    row_setting = "train.row_tokens to 0, or lower " * long_rows
    require("a step", lambda rows: step(rows + long_rows), f"{row_setting}model.seq_len")
    trainer, network = 24 * later.parameters, 12 * later.parameters  # bytes of their weights
    if config.export.method != "nearest":
        require("calibration", later.calibration, "model.seq_len", trainer)
    length = config.model.seq_len
    plain = partial(later.forward, window=length, predicted=length)
    require("validation", plain, "model.seq_len", trainer + network)
    if scoring.by_document:
        documents = partial(scoring_bytes, later, scoring, "documents", length)
        require("test-time training", documents, "eval.ttt_rank, model.seq_len", network)
    if scoring.global_documents:
        phase = partial(scoring_bytes, later, scoring, "global phase", length)
        require(
            "a global phase", phase, "eval.global_documents to 0, or lower model.seq_len", network
        )

    asked = BatchShare(config, world).shape[0]
    if (rows := rows_that_fit(step, asked, free)) == asked:
        return config
    return apply_settings(config, {"train.micro_batch_tokens": max(1, rows - long_rows) * window})


def step_rate(rate: float, cores: float, width: int, compiled: bool) -> float:
    """The FLOP a second of steps, where large products reach `rate`. A GPU has no `cores`.

    The work beside the products goes with the width, not its square, and compiling saves 60% of it.
    A core takes about the same time for that, however fast its products are.
    """
    beside = 1.2e-9 / cores if cores else 800 / rate
    return 1 / (1.6 / rate + beside / width * (0.4 if compiled else 1))


def cores_of(world: World) -> int:
    return 0 if world.on_gpu else world.size * torch.get_num_threads()


def expected_steps(config: Config, rate: float) -> int:
    """A rough figure, if steps reach `rate` FLOP a second. A dry run measures it."""
    train = config.train
    shares = {False: train.recurrence_from, True: 1 - train.recurrence_from}
    tokens = sum(share * rate / token_flops(config.stepped, on) for on, share in shares.items())
    by_clock = train.max_seconds * tokens / train.batch_tokens
    return min(train.iterations, round(by_clock)) if train.max_seconds else train.iterations


def outlook(config: Config, rate: float, alternatives: dict[str, Config]) -> Iterator[str]:
    """Log lines. If the config is far too large, they name the first alternative that is not."""

    def too_large(config: Config) -> bool:
        return expected_steps(config, rate) < min(FEW_STEPS, config.train.iterations // 4)

    yield f"expected_steps:{expected_steps(config, rate)}"
    if config.train.compile_on_clock or not too_large(config):  # a plan has done what it can
        return
    same = {
        "model.vocab_size": config.model.vocab_size,
        "train.max_seconds": config.train.max_seconds,
    }
    others = {name: apply_settings(other, same) for name, other in alternatives.items()}
    advice = next(
        (
            f"--config {name} would make about {expected_steps(other, rate):,} in the same time"
            for name, other in others.items()
            if not too_large(other)
        ),
        "Give it more time with train.max_seconds, or a smaller model",
    )
    yield f"warning: this config is far too large for this machine, with so few steps. {advice}."
