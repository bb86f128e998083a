"""Finding the files that describe entries."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from bese.errors import BeseError, cause_of
from bese.files import real_path

SUBMISSION, RESULT, README, RECORDS = "submission.json", "result.json", "README.md", "records"


def named_like(usual: str, names: Iterable[str]) -> list[str]:
    """The usual name or, failing that, those with a suffix, as in submission_ternary.json."""
    stem, extension = map(re.escape, usual.rsplit(".", 1))
    pattern = re.compile(rf"{stem}([_.-].+)?\.{extension}", re.IGNORECASE)
    alike = sorted(filter(pattern.fullmatch, names))
    return [name for name in alike if name.lower() == usual.lower()] or alike


def is_markdown(file: Path) -> bool:
    return file.suffix.lower() == ".md"


def find_files(path: Path) -> list[Path]:
    remedy = "Name a challenge checkout, a submission, a run folder or a sweep folder."
    if not path.exists():
        raise BeseError(f"{path}: no such file or folder. {remedy}")
    if path.name == "sweep.json" and path.is_file():
        path = path.parent
    files = list(walk(path)) if path.is_dir() else [path]
    if not files:
        raise BeseError(f"{path} holds no {SUBMISSION}, and no finished run's {RESULT}. {remedy}")
    return files


def walk(root: Path) -> Iterator[Path]:
    """Hidden folders and virtual environments are skipped, and links are followed once."""

    def refuse(error: OSError) -> None:
        raise BeseError(f"{cause_of(error)}. Make it readable, or name the folders beside it.")

    seen = set()
    for name, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(name)
        if real_path(folder) in seen or ("pyvenv.cfg" in files and folder != root):
            folders.clear()
            continue
        seen.add(real_path(folder))
        folders[:] = sorted(child for child in folders if not child.startswith("."))
        wanted = {RESULT, README.lower()} if RECORDS in folders else {RESULT}
        found = [file for file in files if file.lower() in wanted] + named_like(SUBMISSION, files)
        yield from (folder / file for file in sorted(found))


def readme_above(path: Path) -> Path | None:
    """Of the checkout, if `path` is its records/ or one track's folder there."""
    folder = real_path(path)
    if folder.name.startswith("track_"):
        folder = folder.parent
    readme = folder.parent / README
    return readme if folder.name == RECORDS and readme.is_file() else None
