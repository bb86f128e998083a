"""Arguments and options that several commands share."""

from argparse import SUPPRESS
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from model.settings import FlagParser
from model.train.wish import WishParser

DataFolder = Annotated[
    Path | None,
    Option("--data", metavar="DIR", help="Shards from `bese prepare`, or the official ones."),
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="SECTION.KEY=VALUE", help="Change one setting. May be repeated."),
]
Wandb = Annotated[bool, Option("--wandb", help="Log the metrics to Weights & Biases.")]
Ranks = Annotated[
    int | None, Option(metavar="N", min=1, help="Ranks in each run. Default: one a GPU.")
]
StatusFile = Annotated[Path | None, Option(hidden=True)]  # see model.train.launch


def with_training_flags(*unlisted: str, parser: type[FlagParser] = WishParser) -> dict[str, Any]:
    """For a command that hands the flags which typer does not know to a `parser`."""
    listing = parser(*unlisted, add_help=False, usage=SUPPRESS).format_help()
    return {
        "context_settings": {"allow_extra_args": True, "ignore_unknown_options": True},
        "epilog": f"\b\n{listing}",  # \b keeps its lines as they are
    }
