"""Running a `bese-lm` command in processes of its own, on one rank or several."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from bese.errors import BeseError
from model.train.terminal import on_stop_signals
from model.world import World


@dataclass(frozen=True)
class Ending:
    status: int
    stop_signal: int  # the first that was passed on, or 0


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def count_ranks(asked: int | None) -> int:
    """To start. Under torchrun, this process is one of them already."""
    if under_torchrun() and asked:
        raise BeseError("torchrun has set the ranks. Leave out the command's --nproc-per-node.")
    return 1 if under_torchrun() else asked or torch.cuda.device_count() or 1


def as_flags(assignments: Sequence[str] = (), **options: object) -> list[str]:
    """What gives a command these options again."""
    given = [(name, value) for name, value in options.items() if value is not None]
    flags = [f"--{name}" + f"={v}" * (v is not True) for name, v in given if v is not False]
    return flags + [f"--set={each}" for each in assignments]


def launch(arguments: Sequence[str], ranks: int) -> Ending:
    """Waits for the command, and passes stop signals on to it."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    child = subprocess.Popen(
        [sys.executable, *launcher * (ranks > 1), "-m", "model.cli", *arguments],
        # With the working folder on the path, a user's own model.py would hide our package.
        env=os.environ | {"PYTHONSAFEPATH": "1"},
        # torchrun heeds SIGHUP even under nohup, and stops waiting for its ranks when a signal
        # is repeated, as a hang-up's is. So it gets none from the terminal, and each once from us.
        start_new_session=ranks > 1,
    )
    passed: list[int] = []

    def pass_on(number: int) -> None:
        if number not in passed:
            passed.append(number)
            child.send_signal(number)

    with on_stop_signals(pass_on, signal.SIGQUIT):
        status = child.wait()
    return Ending(status, passed[0] if passed else 0)


def verdict_on_ranks(command: str, arguments: Sequence[str], ranks: int) -> int:
    """Run a command whose status is its verdict under torchrun, and return that status.

    It comes back in a file, since torchrun reports a rank that exits with 1 as a crash.
    """
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "status")
        ending = launch([command, f"--status-file={file}", *arguments], ranks)
        if ending.status:
            raise BeseError(f"{command} stopped with status {ending.status}, for the reason above.")
        return int(file.read_text())


def hand_back(failed: bool, status_file: Path | None, world: World) -> int:
    """The status to exit with, which is 0 where `verdict_on_ranks` waits for a file."""
    if status_file and world.rank == 0:
        status_file.write_text(str(int(failed)))
    return int(failed and not status_file)
