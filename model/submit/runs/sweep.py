"""Running one recipe for several seeds, each in processes of its own."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from bese.errors import BeseError
from bese.files import write_atomic
from model.recipes import find_config, load_config
from model.settings import apply_settings, user_settings
from model.submit.finished import FinishedRun, find_run_folders, read_finished, seed_table
from model.submit.runs.launch import as_flags, launch, under_torchrun
from model.submit.runs.opening import open_run_data
from model.submit.script import build_script
from model.submit.statistics import summarize
from model.train.caps import Cap, broken_caps
from model.train.folder import RunFolder

SWEEP_VERSION = 1


def parse_seeds(text: str) -> list[int]:
    try:
        seeds = [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        seeds = []
    if not seeds or len(set(seeds)) < len(seeds):
        raise BeseError(f"--seeds {text}: give different whole numbers, such as 1337,42,314.")
    return seeds


class Sweep:
    def __init__(
        self, out: Path, name: str | None, data: Path | None, sets: list[str], stop_on_cap: bool
    ) -> None:
        if under_torchrun():
            raise BeseError(
                "a sweep starts torchrun itself. Run it directly, with --nproc-per-node."
            )
        settings = user_settings(None, data, sets)
        path = find_config(name, settings)
        with TemporaryDirectory() as scratch:
            self.config, self.data = open_run_data(load_config(path, settings), Path(scratch))
        self.out, self.stop_on_cap = out, stop_on_cap
        self.flags = as_flags(sets, config=path, data=data, resume=True)

    def folder(self, seed: int) -> RunFolder:
        return RunFolder(self.out / f"seed{seed}")

    def run(
        self, seeds: Sequence[int], ranks: int, wandb: bool, say: Callable[[str], None]
    ) -> list[FinishedRun]:
        # Every folder is looked at first, so that a clash does not wait for hours of training.
        finished = [seed for seed in seeds if self.is_finished(seed)]
        for seed in finished:
            self.require_caps(seed)
        if len(finished) < len(seeds) and (older := self.of_other_code(finished)):
            say(
                f"warning: {', '.join(older)} ran with other code, and `pack` refuses a mix. To "
                f"train every seed with this code, move those folders out of {self.out}."
            )
        for seed in seeds:
            say(f"seed {seed}: {'finished, skipped' if seed in finished else 'training'}")
            if seed not in finished:
                self.train(seed, ranks, wandb)
                self.require_caps(seed)
        runs = [read_finished(self.folder(seed)) for seed in seeds]
        save_sweep(self.out, runs)
        return runs

    def is_finished(self, seed: int) -> bool:
        config = apply_settings(self.config, {"train.seed": seed})
        return self.folder(seed).admit(config, self.data.fingerprint, resume=True)

    def of_other_code(self, seeds: Sequence[int]) -> list[str]:
        code = hashlib.sha256(build_script(self.config, self.data.tokenizer)).hexdigest()
        folders = map(self.folder, seeds)
        return [f.path.name for f in folders if f.saved_result().code_sha256 != code]

    def train(self, seed: int, ranks: int, wandb: bool) -> None:
        folder = self.folder(seed)
        own = as_flags(seed=seed, out=folder.path, wandb=wandb)
        ending = launch(["train", *self.flags, *own], ranks)
        if ending.status:
            outlook = f"With no checkpoint in {folder.path}, the same command starts it again."
            if folder.checkpoint.is_file() or folder.result.exists():
                outlook = f"The same command goes on from what is saved in {folder.path}."
            raise BeseError(
                f"seed {seed} stopped with status {ending.status}, for the reason above. {outlook}"
            )
        if ending.stop_signal:  # it came too late to stop this seed
            raise BeseError(
                f"signal {ending.stop_signal} stopped the sweep after seed {seed}. "
                "The same command goes on from there."
            )

    def require_caps(self, seed: int) -> None:
        if not self.stop_on_cap:
            return
        result = read_finished(self.folder(seed)).result
        figures = result.train_seconds, result.eval_seconds, result.bytes_total
        if caps := broken_caps(*figures, self.config):
            raise BeseError(
                f"seed {seed} breaks a cap: {'; '.join(map(str, caps))}. To go on, "
                f"{self.remedy(self.folder(seed), caps)}. Or leave out --stop-on-cap, and accept "
                "runs that break the rules."
            )

    def remedy(self, broken: RunFolder, caps: Sequence[Cap]) -> str:
        """What leads to runs that keep the caps, and that `pack` takes as one recipe."""
        limits = {cap.name: cap.limit for cap in caps}
        changes = []
        # A run that passed its own time cap met a stall, and needs no other setting.
        shorter = "training" in limits and limits["training"] != self.config.train.max_seconds
        if shorter:
            changes.append(f"--set train.max_seconds={limits['training']:g}")
        if "size" in limits:
            changes.append(f"--set export.max_bytes={limits['size']:.0f}")
        if "scoring" in limits:
            changes.append("cheaper eval settings, such as a larger eval.stride or eval.ttt_chunk")

        def must_train_again(folder: RunFolder) -> bool:
            fixed = folder.result.exists() and not folder.checkpoint.exists()
            stalled = "training" in limits and folder == broken
            return shorter or stalled or (fixed and bool(changes))

        again = [f.path.name for f in find_run_folders(self.out) if must_train_again(f)]
        move = f"move {', '.join(again)} out of {self.out}, to be trained again, and " * bool(again)
        added = f" with {' and '.join(changes)}" * bool(changes)
        kept = f", which scores {broken.path.name} again with no training"
        return f"{move}run the same command{added}{kept * (broken.path.name not in again)}"


def save_sweep(out: Path, runs: Sequence[FinishedRun]) -> None:
    summary = summarize(scores := [run.result.val_bpb for run in runs])
    report = {
        "version": SWEEP_VERSION,
        "val_bpb": summary.mean,
        "val_bpb_std": summary.std,
        "val_bpb_ci95": summary.interval,
        "lossless": all(run.result.lossless for run in runs),
        "seeds": [run.result.seed for run in runs],
        "seed_val_bpb": scores,
    }
    write_atomic(out / "sweep.json", json.dumps(report, indent=2) + "\n")
    write_atomic(out / "sweep.md", seed_table(runs))
