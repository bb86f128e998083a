"""Options and output that the tokenizer commands have in common."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

from typer import Argument, Option

from bese.data.reading.inputs import STDIN, list_files
from bese.errors import BeseError
from bese.files import atomic_output, tidy_on_signals

DEFAULT_TOKENIZER = "bese288"

Inputs = Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders, globs, or -.")]
Field = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="The field that holds the text. Repeat it to join several."),
]
TokenizerName = Annotated[
    str, Option(metavar="NAME|FILE", help="The tokenizer, or a model file or run that has it.")
]
Out = Annotated[Path | None, Option(metavar="FILE", help="Write here, not to standard output.")]
Workers = Annotated[int | None, Option(metavar="N", help="Threads. By default, one a core.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def printable(text: str, keep: str = "") -> str:
    """With escapes for whatever could steer a terminal or would not be seen."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def refuse_overwriting(out: Path | None, inputs: list[str]) -> None:
    if out is not None and out.is_file():
        files = [f for name in inputs for f in list_files(name) if f != STDIN and f.exists()]
        if any(map(out.samefile, files)):
            raise BeseError(f"--out {out} is also an input. Name another file.")


@contextmanager
def whole_output(out: Path | None) -> Iterator[BinaryIO]:
    """Where a command's result goes. If the command fails, nothing of it appears."""
    if out is not None and out != STDIN:
        with tidy_on_signals(), atomic_output(out) as file:
            yield file
        return
    with tempfile.TemporaryFile() as draft:
        yield draft
        draft.seek(0)
        shutil.copyfileobj(draft, sys.stdout.buffer)
        sys.stdout.buffer.flush()
