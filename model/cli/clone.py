"""The warning that edits in a clone are not what runs."""

import os
import sys
from pathlib import Path

import model
from model.submit.runs.clone import differing_files, find_clone

WARNED = "_BESE_WARNED_OF_CLONE"  # in the environment, so that the runs of a sweep stay silent


def warn_if_clone_differs() -> None:
    """Once, from rank 0."""
    if WARNED in os.environ or os.environ.get("RANK", "0") != "0":
        return
    clone = find_clone(Path.cwd())
    if clone and (files := differing_files(clone)):
        os.environ[WARNED] = "1"
        more = f" and {len(files) - 1} more" if files[1:] else ""
        print(
            f"warning: this command runs the package in {Path(model.__file__).parents[1]}, not "
            f"the clone in {clone}, which differs from it in {files[0]}{more}. "
            "To use the clone, run `pip install -e .` in it.",
            file=sys.stderr,
        )
