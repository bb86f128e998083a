"""`bese-lm sweep`, `export`, `compare` and `plot`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from bese.cli.shared import AsJson
from bese.console import printable
from bese.errors import BeseError
from model.cli.options import Assignments, Ranks, Wandb
from model.settings import note_unread_variables, parse_assignments
from model.train.clone import warn_if_clone_differs
from model.train.wish import parse_wish


def sweep(
    context: Context,
    out: Annotated[Path, Option(metavar="DIR", help="Gets a folder for each seed.")],
    seeds: Annotated[str, Option(metavar="N,N,...")] = "1337,42,314",
    vary: Annotated[
        list[str] | None,
        Option(metavar="SECTION.KEY=A,B", help="Try each of these values. May be repeated."),
    ] = None,
    nproc_per_node: Ranks = None,
    jobs: Annotated[
        int | None,
        Option(metavar="N", min=1, max=1024, help="Runs at once. With --vary: all that fit."),
    ] = None,
    wandb: Wandb = False,
    stop_on_cap: Annotated[
        bool | None,
        Option(
            help="Stop at the first seed that breaks a cap. Default: for runs on the record "
            "track's text, GPUs and clock, without --vary.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Train each seed that is not finished yet, and print and save their table."""
    from model.experiments.scheduler import Scheduler
    from model.experiments.sweep import Sweep, parse_seeds, plan_grid, planned_config
    from model.train.launch import count_ranks
    from model.train.log import forgive_lost_output

    forgive_lost_output()
    warn_if_clone_differs()
    flags, wish = parse_wish(context.args)
    if flags.seed is not None:
        raise BeseError("--seed: a sweep has several. Name them with --seeds.")
    config, paths = flags.config, {"data.path": flags.data, "train.init_from": flags.init_from}
    sets = [*flags.assignments, *(f"{key}={path}" for key, path in paths.items() if path)]
    wanted, ranks = parse_seeds(seeds), count_ranks(nproc_per_node)

    def say(line: str) -> None:
        print(printable(line), flush=True)

    plan = planned_config(out, config, sets, vary or [], wish, ranks / (jobs or 1), say)
    with plan as (config, sets):
        if vary:
            sweeps = plan_grid(out, config, sets, vary, bool(stop_on_cap))
        else:
            sweeps, jobs = [Sweep(out, config, sets, stop_on_cap)], jobs or 1
        scheduler = Scheduler(sweeps, wanted, say)
        scheduler.run(ranks, jobs, wandb)
    if table := scheduler.save_tables(out):
        print("\n" + table, end="")
    for failure in scheduler.failures.values():
        raise failure


def export(
    source: Annotated[Path, Argument(metavar="RUN|SWEEP", help="It stays as it is.")],
    out: Annotated[Path, Option(metavar="DIR", help="The new run, or the new sweep.")],
    assignments: Assignments = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="The run's shards, if they have moved.")
    ] = None,
    nproc_per_node: Ranks = None,
) -> None:
    """Export and score again with other export or eval settings, with no training."""
    from model.cli.monitors import TerminalMonitor
    from model.experiments.export import export_runs, require_after_training
    from model.train.launch import as_flags, count_ranks, run_on_ranks
    from model.train.log import PrintMonitor, forgive_lost_output
    from model.world import join_world

    forgive_lost_output()
    warn_if_clone_differs()
    note_unread_variables()
    settings = parse_assignments(assignments or [])
    ranks = count_ranks(nproc_per_node)
    require_after_training(settings)
    if ranks > 1:
        flags = as_flags(assignments or [], out=out, data=data)
        run_on_ranks("export", [*flags, str(source.absolute())], ranks)
        return
    monitor = TerminalMonitor() if sys.stdout.isatty() else PrintMonitor()
    with join_world() as world:
        for table in export_runs(source, out, settings, data, world, [monitor]):
            if world.rank == 0:
                print("\n" + table, end="")


def compare(
    paths: Annotated[
        list[Path], Argument(metavar="A B [C...]", help="Runs or sweeps, or the folder of a grid.")
    ],
    picture: Annotated[
        Path | None, Option("--plot", metavar="FILE", help="Also draw them, as `plot` does.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Whether B scores better than A, by how much, and why."""
    from model.experiments.compare import compare_runs, describe_comparison

    first, *further = reports = compare_runs(paths)
    if picture:
        from model.experiments.plot import plot_runs

        plot_runs(paths, picture)
    if as_json:
        print(json.dumps(first | {"further": further}, indent=2))
        return
    print("\n\n\n".join(map(describe_comparison, reports)))
    if picture:
        print(f"wrote {picture}")


def plot(
    paths: Annotated[list[Path], Argument(metavar="DIR...", help="Runs, sweeps or grids.")],
    out: Annotated[Path, Option(metavar="FILE", help=".png, .svg or .pdf")] = Path("plot.png"),
) -> None:
    """Draw each recipe's loss and bits per byte, its final scores, and where its bytes go."""
    from model.experiments.plot import plot_runs

    plot_runs(paths, out)
    print(f"wrote {out}")
