"""`bese-lm train` and `sweep`."""

import shutil
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from typer import Option

from model.cli.options import (
    Assignments,
    ConfigName,
    DataFolder,
    Ranks,
    Resume,
    RunOut,
    Seed,
    Wandb,
)
from model.settings import Settings, user_settings
from model.submit.runs.clone import warn_if_clone_differs
from model.train.terminal import forgive_lost_output

if TYPE_CHECKING:
    from model.train.run import Run
    from model.train.runlog import Monitor
    from model.world import World


def open_run(
    name: str | None,
    settings: Settings,
    out: Path | None,
    resume: bool,
    world: "World",
    monitors: "Sequence[Monitor]",
    scratch: Path,
) -> "Run":
    from model.submit.runs.opening import open_run_data, resolve_run
    from model.submit.script import build_script
    from model.train.folder import RunFolder
    from model.train.run import Run

    asked, folder = world.on_first(lambda: resolve_run(name, settings, out, resume))
    config, dataset = world.on_all(lambda: open_run_data(asked, scratch))
    script = build_script(config, dataset.tokenizer)
    return Run(config, dataset, script, RunFolder(folder), world, monitors)


def train(
    seed: Seed = None,
    config: ConfigName = None,
    data: DataFolder = None,
    out: RunOut = None,
    assignments: Assignments = None,
    resume: Resume = False,
    wandb: Wandb = False,
) -> None:
    """Train a model, export it, and score the exported file."""
    from model.cli.monitors import TerminalMonitor
    from model.train.runlog import PrintMonitor
    from model.world import join_world

    forgive_lost_output()
    warn_if_clone_differs()
    with join_world() as world, TemporaryDirectory() as scratch:
        settings = user_settings(seed, data, assignments or [])
        monitors: list[Monitor] = [TerminalMonitor() if sys.stdout.isatty() else PrintMonitor()]
        if wandb:
            from model.train.mirror import WandbMonitor

            monitors.append(WandbMonitor())
        run = open_run(config, settings, out, resume, world, monitors, Path(scratch))
        run.execute(resume)
        folder = run.folder.path
        if world.rank == 0:
            if not run.config.data.path and not (folder / "data").exists():
                # The packed script cannot make the demo's shards, so they stay with the run.
                shutil.copytree(run.data.val[0].path.parent, folder / "data")
            monitors[0].line(f"The model file and result.json are in {folder}")


def sweep(
    out: Annotated[Path, Option(metavar="DIR", help="Gets a folder for each seed.")],
    seeds: Annotated[str, Option(metavar="N,N,...")] = "1337,42,314",
    config: ConfigName = None,
    data: DataFolder = None,
    assignments: Assignments = None,
    nproc_per_node: Ranks = None,
    resume: Annotated[bool, Option("--resume", help="A sweep always resumes.")] = True,
    wandb: Wandb = False,
    stop_on_cap: Annotated[
        bool, Option("--stop-on-cap", help="Stop at the first seed that breaks a cap.")
    ] = False,
) -> None:
    """Train each seed that is not finished yet, and print and save their table."""
    from model.submit.finished import seed_table
    from model.submit.runs.launch import count_ranks
    from model.submit.runs.sweep import Sweep, parse_seeds

    forgive_lost_output()
    warn_if_clone_differs()
    planned = Sweep(out, config, data, assignments or [], stop_on_cap)
    say = partial(print, flush=True)
    runs = planned.run(parse_seeds(seeds), count_ranks(nproc_per_node), wandb, say)
    print("\n" + seed_table(runs), end="")
