"""The command that ranks runs among the challenge's records."""

import io
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bese.cli.shared import AsJson
from bese.errors import BeseError


class Format(StrEnum):
    TERMINAL = "terminal"
    MARKDOWN = "markdown"
    CSV = "csv"
    JSON = "json"


def leaderboard(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="PATH...", help="Challenge checkouts or READMEs, submissions, runs or sweeps."
        ),
    ],
    form: Annotated[
        Format | None, Option("--format", case_sensitive=False, help="Default: terminal.")
    ] = None,
    as_json: AsJson = False,
    against: Annotated[
        Path | None,
        Option(metavar="PATH", help="The record to beat. Default: the best of each group."),
    ] = None,
) -> None:
    """Rank runs among the challenge's records, and test whether a sweep beats one."""
    from model.submit.leaderboard import formats
    from model.submit.leaderboard.ranking import build_leaderboard

    if as_json and form not in (None, Format.JSON):
        raise BeseError(f"--json and --format {form} ask for two formats. Give one of them.")
    board = build_leaderboard(paths, against)
    if isinstance(sys.stdout, io.TextIOWrapper):  # files are UTF-8; a terminal may be less
        encoding = "utf-8" if form in (Format.CSV, Format.MARKDOWN) else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    if as_json or form is Format.JSON:
        sys.stdout.write(formats.format_json(board))
    elif form is Format.CSV:
        sys.stdout.write(formats.format_csv(board))
    elif form is Format.MARKDOWN:
        sys.stdout.write(formats.format_markdown(board))
    else:
        formats.print_tables(board)
