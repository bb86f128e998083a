"""Asking git which files of a corpus it ignores."""

import os
import subprocess
import tempfile
from pathlib import Path

from bese.errors import BeseError

_LIST = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


class Ignored:
    """A folder that the user names is corpus, even if the repository around it ignores it."""

    def __init__(self) -> None:
        self._below: dict[tuple[Path, bool], set[Path]] = {}

    def covers(self, path: Path, top: Path) -> bool:
        """`path` lies in `top`, the folder that was named."""
        steps = [*(top / step for step in reversed(path.relative_to(top).parents)), path]
        for depth, folder in enumerate(steps[:-1]):
            if (key := (folder, not depth)) not in self._below:
                self._below[key] = _ignored_in(folder, is_top=not depth)
            if not self._below[key].isdisjoint(steps[depth + 1 :]):
                return True
        return False


def _ignored_in(folder: Path, is_top: bool) -> set[Path]:
    around = [folder, *folder.resolve().parents] if is_top else [folder]
    marks = [folder / ".gitignore", *(each / ".git" for each in around)]
    if not any(map(os.path.lexists, marks)):
        return set()
    # It fails outside a repository, and says "./" or fails in a folder that is itself ignored.
    listing = _git(folder, *_LIST)
    if listing.returncode or b"./" in listing.stdout.split(b"\0"):
        with tempfile.TemporaryDirectory() as empty:
            _git(folder, "init", "--bare", "--template=", empty)
            listing = _git(folder, f"--git-dir={empty}", "--work-tree=.", *_LIST)
    return {folder / os.fsdecode(name) for name in listing.stdout.split(b"\0")[:-1]}


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    # A repository's own config could name any program as its monitor.
    command = ["git", "-C", str(folder), "-c", "core.fsmonitor=false", *arguments]
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        raise BeseError(
            f"git is needed to tell which files in {folder} it ignores. Install it."
        ) from None
