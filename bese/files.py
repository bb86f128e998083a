"""Writing files and folders so that a reader finds either all of one or none of it."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bese.errors import BeseError


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, this accepts a loop of links in every Python."""
    return Path(os.path.realpath(path))


def cannot_write(path: Path, error: OSError) -> BeseError:
    return BeseError(
        f"cannot write {path}: {error.strerror or error}. Make room, or choose another place."
    )


@contextmanager
def atomic_output(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error.

    A link stays, and its target is replaced. A device or a pipe is written to as it is.
    """
    if path.is_dir():
        raise BeseError(f"{path} is a folder. Name a file to write.")
    if path.exists() and not path.is_file():
        with path.open("wb") as file:
            yield file
        return
    target = real_path(path)
    draft = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_atomic(path: Path, content: bytes | str) -> None:
    with atomic_output(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def provisional_folder(path: Path) -> Iterator[None]:
    """Make `path` and its parents. Those made here go again if the block leaves them empty."""
    new = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    try:
        path.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for folder in new:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def tidy_on_signals() -> Iterator[None]:
    """A SIGTERM or SIGHUP that would end the process does so after the block has cleaned up."""
    may_handle = threading.current_thread() is threading.main_thread()
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    got: list[int] = []

    def leave(number: int, _: object) -> None:
        got.append(number)
        if len(got) == 1:  # a repeat must not cut the cleaning short
            sys.exit(128 + number)

    for number in fatal * may_handle:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in fatal * may_handle:
            signal.signal(number, signal.SIG_DFL)
        if got:
            signal.raise_signal(got[0])


@contextmanager
def draft_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """A new folder in `parent`. The block moves it, or its files, into place; the rest is lost."""
    draft = parent / f"{prefix}{os.urandom(6).hex()}"  # mkdtemp's folder would be private
    with tidy_on_signals(), provisional_folder(draft):
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)
