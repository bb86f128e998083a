"""Noticing that the clone in the working folder is not the package that runs."""

from pathlib import Path

import bese
import model
from model.recipes import CONFIG_FOLDER


def contents(folder: Path, pattern: str) -> dict[Path, bytes]:
    files = (path for path in folder.rglob(pattern) if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def find_clone(folder: Path) -> Path | None:
    """`folder`, or the nearest one above it, that holds this project's sources."""
    marks = ("pyproject.toml", "bese/__init__.py", "model/__init__.py")
    places = (folder, *folder.parents)
    return next((p for p in places if all((p / mark).is_file() for mark in marks)), None)


def differing_files(clone: Path) -> list[Path]:
    """Sources and configs that the clone and the package in use do not have alike."""
    differing = []
    for name, in_use, pattern in (
        ("bese", Path(bese.__file__).parent, "*.py"),
        ("model", Path(model.__file__).parent, "*.py"),
        ("configs", CONFIG_FOLDER, "*.toml"),
    ):
        ours, theirs = contents(in_use, pattern), contents(clone / name, pattern)
        differing += [name / f for f in sorted(ours | theirs) if ours.get(f) != theirs.get(f)]
    return differing
