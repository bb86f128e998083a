"""`bese-lm train` and `sweep`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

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
from model.settings import user_settings
from model.submit.runs.clone import warn_if_clone_differs
from model.train.terminal import forgive_lost_output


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
    from model.submit.runs.training import train_run
    from model.train.runlog import Monitor, PrintMonitor

    forgive_lost_output()
    warn_if_clone_differs()
    monitors: list[Monitor] = [TerminalMonitor() if sys.stdout.isatty() else PrintMonitor()]
    if wandb:
        from model.train.mirror import WandbMonitor

        monitors.append(WandbMonitor())
    train_run(config, user_settings(seed, data, assignments or []), out, resume, monitors)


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
