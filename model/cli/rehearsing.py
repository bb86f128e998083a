"""`bese-lm rehearse`."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

from bese.cli.shared import AsJson
from bese.console import printable
from model.cli.options import Ranks, StatusFile
from model.train.clone import warn_if_clone_differs
from model.train.wish import parse_wish

if TYPE_CHECKING:
    from model.train.dry_run import Prediction


def describe(found: "Prediction") -> str:
    paces = ", ".join(f"{1000 * each:,.1f} ms {name}" for name, each in found.step_seconds.items())
    lines = [
        f"Predicted for {found.hardware}:",
        f"steps      {found.steps:,} ({paces})",
        f"tokens     {found.train_tokens:,}, which is {found.epochs:.2f} of the training text",
        f"training   {found.train_seconds:,.1f} s",
        f"scoring    {found.eval_seconds:,.1f} s",
        f"size       {found.bytes_total:,} bytes",
        *(f"warning: {warning}" for warning in found.warnings),
        *(f"FAIL  {fault}" for fault in found.faults),
    ]
    return printable(
        "\n".join(lines + ["PASS  no cap would break"] * (not found.faults)), keep="\n"
    )


def rehearse(
    context: Context,
    wandb: Annotated[bool, Option("--wandb", help="Taken, but nothing is sent.")] = False,
    nproc_per_node: Ranks = None,
    as_json: AsJson = False,
    status_file: StatusFile = None,
) -> None:
    """Try every part of a run briefly, and predict it. The status is 1 if a cap would break."""
    from model.train.dry_run import DryRun
    from model.train.launch import count_ranks, hand_back, verdict_on_ranks
    from model.train.log import PrintMonitor
    from model.train.start import opened_job

    warn_if_clone_differs()
    flags, wish = parse_wish(context.args)
    settings = flags.settings()
    ranks = count_ranks(nproc_per_node)
    if ranks > 1:
        raise Exit(verdict_on_ranks("rehearse", context.args + ["--json"] * as_json, ranks))
    asked = flags.config, settings, flags.out, flags.resume
    with opened_job(*asked, [PrintMonitor(sys.stderr)], wish, dry=True) as job:
        found, world = DryRun(job).predict(flags.resume), job.world
        if world.rank == 0:
            report = {"passed": not found.faults} | asdict(found)
            print(json.dumps(report) if as_json else describe(found), flush=True)
        status = hand_back(bool(found.faults), status_file, world)
    raise Exit(status)
