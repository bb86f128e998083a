"""Finished runs of one recipe, and their table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bese.columns import markdown_table
from bese.errors import BeseError
from bese.text_files import read_text_file
from model.settings import Settings
from model.submit.script import stated_settings
from model.submit.statistics import summarize
from model.submit.tracks import track_of
from model.train.folder import RunFolder
from model.train.result import RunResult


def find_run_folders(path: Path) -> list[RunFolder]:
    """`path` if it is a run, else the runs directly inside it."""
    inside = sorted(path.iterdir()) if path.is_dir() else []
    folders = [folder for each in [path, *inside] if (folder := RunFolder(each)).config.is_file()]
    if not folders:
        raise BeseError(f"{path} holds no run. Name the --out folder of `train` or `sweep`.")
    return folders[:1] if folders[0].path == path else folders


@dataclass(frozen=True)
class FinishedRun:
    folder: RunFolder
    result: RunResult

    @property
    def settings(self) -> Settings:
        return stated_settings(read_text_file(self.folder.config), self.folder.config)

    @property
    def track(self) -> str:
        run = self.result
        amounts = run.bytes_total, run.train_seconds, run.eval_seconds
        return track_of(run.official_validation and run.lossless, run.hardware, *amounts)


def read_finished(folder: RunFolder) -> FinishedRun:
    if not folder.result.exists():
        raise BeseError(f"{folder.path} is not finished. Resume it, or move it away.")
    return FinishedRun(folder, folder.saved_result())


def seed_table(runs: Sequence[FinishedRun]) -> str:
    """Markdown that also reads well in a terminal."""
    mark = "" if all(run.result.lossless for run in runs) else " lossy"
    rows = [["seed", "val_bpb", "val_loss", "steps", "train s", "score s", "bytes"]]
    for run in (each.result for each in runs):
        scores = [f"{run.val_bpb:.5f}{mark}", f"{run.val_loss:.5f}"]
        times = [f"{run.train_seconds:.1f}", f"{run.eval_seconds:.1f}"]
        rows.append([str(run.seed), *scores, f"{run.steps:,}", *times, f"{run.bytes_total:,}"])
    summary = summarize([run.result.val_bpb for run in runs])
    spread = "One seed gives no standard deviation and no interval."
    if summary.interval:
        low, high = summary.interval
        spread = (
            f"Standard deviation {summary.std:.5f}. "
            f"95% confidence interval (Student's t) {low:.5f} to {high:.5f}."
        )
    return f"{markdown_table(rows)}\n\nMean val_bpb {summary.mean:.5f}{mark}. {spread}\n"
