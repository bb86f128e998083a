"""What the `bese` and `bese-lm` commands share: list options, and errors without tracebacks."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from bese.errors import BeseError, describe_error, enough_cpu_memory
from bese.garbage import collect_less

LIST_OPTIONS = ("--train", "--val", "--corpus")


def make_app(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def print_version(context: typer.Context, wanted: bool) -> None:
    if wanted:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(context.info_name, version("bese"))
        except PackageNotFoundError:
            raise BeseError("bese is not installed here. Run `pip install -e .`.") from None
        raise typer.Exit


def version_option(
    version: Annotated[
        bool,
        typer.Option("--version", callback=print_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass  # as an app's callback, it gives the app this option


def spread_lists(arguments: Sequence[str]) -> list[str]:
    """Turn `--val a b` into `--val a --val b`, the only form of a list that typer reads."""
    spread: list[str] = []
    option = None
    for argument in arguments:
        if argument.startswith("-") and argument != "-":
            name = argument.partition("=")[0]
            option = name if name in LIST_OPTIONS else None
        elif option and spread[-1] != option:
            spread.append(option)
        spread.append(argument)
    return spread


def run_app(app: typer.Typer, name: str, arguments: Sequence[str] | None = None) -> None:
    """Run a command line and exit with its status."""
    collect_less()
    try:
        with enough_cpu_memory():
            app(spread_lists(sys.argv[1:] if arguments is None else arguments), prog_name=name)
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (BeseError, OSError) as error:
        print(describe_error(error), file=sys.stderr)
        sys.exit(1)
