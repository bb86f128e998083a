"""`bese-lm train`."""

import sys

from typer import Context

from bese.files import tidy_on_signals
from model.cli.options import Wandb
from model.train.clone import warn_if_clone_differs
from model.train.wish import parse_wish


def train(context: Context, wandb: Wandb = False) -> None:
    """Train a model, export it, and score the exported file.

    \b
    bese-lm train book.txt --minutes 3 --out runs/book
    """
    from model.cli.monitors import TerminalMonitor
    from model.train.log import Monitor, PrintMonitor, forgive_lost_output
    from model.train.start import train_run

    flags, wish = parse_wish(context.args)
    forgive_lost_output()
    warn_if_clone_differs()
    monitors: list[Monitor] = [TerminalMonitor() if sys.stdout.isatty() else PrintMonitor()]
    if wandb:
        from model.train.wandb_logger import WandbLogger

        monitors.append(WandbLogger(flags.resume))
    # Outside the steps, SIGTERM would leave drafts behind, and wandb would not hear of it.
    with tidy_on_signals():
        train_run(flags.config, flags.settings(), flags.out, flags.resume, monitors, wish)
