"""The `bese-lm` command. Each command imports torch only when it runs, so `--help` is quick."""

from bese.cli.shared import make_app, run_app, version_option
from model.cli import describing, experiments, leaderboard, rehearsing, submitting, training, using
from model.cli.convert import convert
from model.cli.options import with_training_flags
from model.settings import FlagParser


def main() -> None:
    app = make_app("Train, score and submit language models for Parameter Golf.")
    app.callback()(version_option)
    app.command(**with_training_flags())(training.train)
    app.command(**with_training_flags())(rehearsing.rehearse)
    of_one_run = "--seed", "--out", "--resume"
    app.command(**with_training_flags(*of_one_run))(experiments.sweep)
    app.command(**with_training_flags(*of_one_run, "--init-from", parser=FlagParser))(
        submitting.estimate
    )
    app.command("eval")(using.evaluate)
    for command in (
        *(experiments.export, experiments.compare, experiments.plot),
        *(submitting.pack, submitting.check, leaderboard.leaderboard),
        *(using.compress, using.decompress, using.sample),
    ):
        app.command()(command)
    app.command()(describing.info)
    app.command()(using.safetensors)
    app.command()(convert)
    run_app(app, "bese-lm")


def train_main() -> None:
    """`bese-lm train` as a program of its own, for torchrun."""
    app = make_app("")
    app.command(**with_training_flags())(training.train)
    run_app(app, "train_gpt.py")
