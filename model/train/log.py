"""train.log and metrics.jsonl, and the monitors that follow them, such as a terminal."""

import json
import math
import os
import platform
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TextIO

import torch

from bese.data.dataset import Dataset
from model.config import Config
from model.eval.score import Score
from model.nn import token_flops
from model.train.folder import RunFolder
from model.train.schedule import Phase, context_tokens

QUIET_SECONDS = 10  # after which export and scoring print how far they are
PACKAGES = ("numpy", "triton", "flash_attn_3", "constriction", "sentencepiece")


class Monitor:
    """Follows a run from rank 0. A subclass overrides what it needs."""

    def start(self, folder: RunFolder, config: Config) -> None: ...
    def line(self, text: str) -> None: ...
    def step(self, step: int, loss: float, progress: float) -> None: ...
    def steps_ended(self) -> None: ...
    def progress(self, work: str, share: float | None) -> None: ...
    def metrics(self, row: dict[str, Any]) -> None: ...
    def close(self) -> None: ...


class PrintMonitor(Monitor):
    def __init__(self, stream: TextIO | None = None) -> None:
        self.stream, self.last_line = stream, time.monotonic()

    def line(self, text: str) -> None:
        print(text, file=self.stream, flush=True)
        self.last_line = time.monotonic()

    def progress(self, work: str, share: float | None) -> None:
        if time.monotonic() > self.last_line + QUIET_SECONDS:
            self.line(work if share is None else f"{work}: {share:.0%}")


def quoted(text: str) -> str:
    """A user's text on one line, in a form that passes for no `key:value` of the log."""
    return json.dumps(text).replace(":", "\\u003a")


def append_whole(path: Path, content: bytes | bytearray) -> None:
    """All of `content` or none, so that no line is left cut short."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise


class RunLog:
    """Ranks other than 0 get no monitors and never call `start`, so they stay silent."""

    def __init__(
        self, config: Config, folder: RunFolder, monitors: Sequence[Monitor], lossless: bool
    ) -> None:
        self.config, self.folder, self.monitors = config, folder, monitors
        self.lossless, self.mark = lossless, "" if lossless else " lossy"
        self.started = self.warned = False
        self.unwritten = {folder.log: bytearray(), folder.metrics: bytearray()}
        self.last_phase = Phase(1.0, 0.0, recurrent=False, qat=False)
        self.losses: list[float] = []
        self.flops = {on: token_flops(config.stepped, on) for on in (False, True)}
        self.matrix_rate = math.inf  # FLOP a second of the hardware, once measured
        self.last_row_seconds = 0.0

    def start(self) -> None:
        """Lines wait until now, so that a run that cannot start leaves no folder."""
        self.started = True
        for monitor in self.monitors:
            monitor.start(self.folder, self.config)

    def flush(self) -> dict[Path, OSError]:
        """Returns the files that took nothing. Their lines wait for the next try."""
        failed = {}
        for path, waiting in self.unwritten.items():
            if self.started and waiting:
                try:
                    append_whole(path, waiting)
                    waiting.clear()
                except OSError as error:
                    failed[path] = error
        return failed

    def append(self, path: Path, text: str) -> None:
        self.unwritten[path] += text.encode(errors="replace") + b"\n"
        for failed, error in self.flush().items():
            if not self.warned:
                self.warned = True
                self.line(f"warning: cannot write {failed}: {error.strerror}. Lines wait for room.")

    def line(self, text: str) -> None:
        for monitor in self.monitors:
            monitor.line(text)
        self.append(self.folder.log, text)

    def metrics(self, **row: Any) -> None:
        for monitor in self.monitors:
            monitor.metrics(row)
        self.append(self.folder.metrics, json.dumps(row))

    def step_line(self, step: int, seconds: float, middle: str, mark: str = "") -> None:
        self.line(
            f"step:{step}/{self.config.train.iterations} {middle} "
            f"train_time:{1000 * seconds:.0f}ms step_avg:{1000 * seconds / step:.2f}ms{mark}"
        )

    def step(self, step: int, loss: float, seconds: float, progress: float, phase: Phase) -> None:
        if phase.recurrent and not self.last_phase.recurrent:
            self.line(f"recurrence:on from_step:{step}")
        if phase.qat and not self.last_phase.qat:
            self.line(f"qat:on from_step:{step}")
        if phase.context != self.last_phase.context:
            length = context_tokens(self.config.stepped.seq_len, phase.context)
            self.line(f"context:{length} from_step:{step}")
        self.last_phase = phase
        self.losses.append(loss)
        if step <= 10 or step % self.config.train.log_every == 0:
            self.step_line(step, seconds, f"train_loss:{loss:.4f}")
            tokens = len(self.losses) * self.config.train.batch_tokens
            speed = tokens / max(seconds - self.last_row_seconds, 1e-9)
            share = speed * self.flops[phase.recurrent] / self.matrix_rate
            if step % self.config.train.log_every == 0:
                self.line(f"speed tokens_per_second:{speed:.0f} matrix_rate_share:{share:.3f}")
            self.last_row_seconds = seconds
            self.metrics(
                step=step,
                train_seconds=round(seconds, 3),
                train_loss=loss,
                mean_train_loss=sum(self.losses) / len(self.losses),
                rate=phase.rate,
                tokens_per_second=round(speed),
                matrix_rate_share=round(share, 4),
            )
            self.losses.clear()
        for monitor in self.monitors:
            monitor.step(step, loss, progress)

    def steps_ended(self) -> None:
        for monitor in self.monitors:
            monitor.steps_ended()

    def progress(self, work: str, share: float | None = None) -> None:
        """Of export and scoring. It is shown, and not kept."""
        for monitor in self.monitors:
            monitor.progress(work, share)

    def validation(self, step: int, seconds: float, score: Score) -> None:
        self.step_line(
            step, seconds, f"val_loss:{score.loss:.4f} val_bpb:{score.bpb:.4f}", self.mark
        )
        self.metrics(
            step=step,
            train_seconds=round(seconds, 3),
            val_loss=score.loss,
            val_bpb=score.bpb,
            lossless=self.lossless,
        )

    def final(self, name: str, score: Score) -> None:
        self.line(f"{name} val_loss:{score.loss:.8f} val_bpb:{score.bpb:.8f}{self.mark}")

    def close(self) -> None:
        self.flush()
        for monitor in self.monitors:
            monitor.close()


def package_versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found | {"torch": str(torch.__version__)}  # only this always names its CUDA: +cu128


def statements(config: Config, data: Dataset) -> list[str]:
    """What a log says of its run, so that a reviewer needs no other file.

    The settings of `data` only say where the shards lie, so their digests stand in for them.
    """
    lines = [
        f"val_text_id:{data.val_text_id} shards_sha256:{data.sha256()}",
        " ".join(f"{key}:{value}" for key, value in data.preparation.items()),
        "packages " + " ".join(f"{name}=={number}" for name, number in package_versions().items()),
    ]
    for section in (config.model, config.train, config.export, config.eval):
        pairs = (
            f"{name}={quoted(value) if isinstance(value, str) else json.dumps(value)}"
            for name, value in asdict(section).items()
        )
        lines.append(f"settings [{section.title}] {' '.join(pairs)}")
    if not data.preparation["leak_check"]:
        lines.append("warning: no leak check has kept validation text out of the training shards")
    return lines


def final_pass(config: Config) -> str:
    """All that the final score rests on, as a name for the log."""
    export, scoring = config.export, config.eval
    parts = {
        "trellis" if export.method == "trellis" else f"int{export.bits}": True,
        "by_document" if scoring.by_document else "sliding_window": True,
        "test_time_training": scoring.ttt_rank,
        "global_phases": scoring.global_documents,
        "fitted_tilt": scoring.fitted,
        "memory_tilt": scoring.memory and not scoring.fitted,
        "ngram_tilt": scoring.tilt and not scoring.fitted,
    }
    return "+".join(name for name, used in parts.items() if used)


class ForgivingStream:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        # A path may hold bytes that are no text, or letters that a Windows code page lacks.
        encoding = self.stream.encoding or "utf-8"
        with suppress(OSError):
            self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self.stream.flush()


def forgive_lost_output() -> None:
    """A closed terminal or pipe, or a full disk, then fails no print, nor the flush at exit."""
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            setattr(sys, name, ForgivingStream(stream))
