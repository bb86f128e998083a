"""`model.fit`: training from Python.

A run takes over signals, torch's threads and modes, its compiler's caches and the allocator. So it
gets a process of its own, and the caller's stays as it was. That process runs this very file as a
script: it takes a request in JSON, and leaves the result or the error in a file.
"""

import json
import os
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bese.errors import BeseError, cause_of, enough_cpu_memory, note
from bese.files import write_atomic
from bese.parallel import collect_less
from model.inference.arguments import AnyPath, as_documents, as_path, as_seed, as_settings
from model.settings import Flags
from model.train.launch import run_relayed, stop_with
from model.train.result import RunResult
from model.train.signals import STOP_SIGNALS, on_stop_signals
from model.train.wish import Wish, parse_size

LINES_OF_A_CRASH = 40
REQUEST_NAME = "request.json"


@dataclass(frozen=True, kw_only=True)
class FitResult(RunResult):
    """The fields of result.json, and where the run is."""

    folder: str


def fit(
    config: AnyPath | None = None,
    data: AnyPath | None = None,
    out: AnyPath | None = None,
    *,
    text: AnyPath | Iterable[AnyPath] = (),
    minutes: float | None = None,
    size: str | int | None = None,
    val: AnyPath | Iterable[AnyPath] = (),
    field: str | Iterable[str] = (),
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    init_from: AnyPath | None = None,
    verbose: bool = False,
) -> FitResult:
    """Train a model, export it and score the exported file, as `bese-lm train` does.

    The arguments are that command's flags, with the same defaults. `text` and `val` name files,
    folders or globs. `settings` stands for `--set`, as in {"train.iterations": 200}. `verbose`
    prints the log as it is written.
    """
    named = {"config": config, "data": data, "out": out, "init_from": init_from}
    paths = {name: str(as_path(path, name)) for name, path in named.items() if path is not None}
    if isinstance(config, str) and not config.startswith("~"):
        paths["config"] = config  # "./demo" is a file, and as a Path it would be a shipped name
    if not (minutes is None or (isinstance(minutes, Real) and not isinstance(minutes, bool))):
        raise BeseError(f"minutes is {minutes!r}. Give a number, such as 3.")
    wish = Wish(
        as_inputs(text, "text"),
        as_inputs(val, "val"),
        [*as_documents(field, "field")],
        None if minutes is None else float(minutes),
        None if size is None else parse_size(size),
    )
    chosen = Flags().settings() | wish.settings() | as_settings(settings)
    if seed is not None:
        chosen["train.seed"] = as_seed(seed)
    if data is not None:
        chosen["data.path"] = paths["data"]
    if init_from is not None:
        chosen["train.init_from"] = paths["init_from"]
    request = {"settings": chosen, "resume": bool(resume), "wish": asdict(wish)}
    answer = ask_child(paths | request, verbose)
    if "error" in answer:
        raise BeseError(answer["error"])
    return FitResult(**answer)


def as_inputs(given: AnyPath | Iterable[AnyPath], name: str) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    inputs = [str(as_path(each, name)) for each in (given if several else [given])]  # type: ignore[arg-type,union-attr]
    if "-" in inputs:
        raise BeseError(f"{name} is '-', but fit reads no standard input. Name a file.")
    return inputs


def ask_child(request: dict[str, Any], verbose: bool) -> dict[str, Any]:
    last_lines: deque[str] = deque(maxlen=LINES_OF_A_CRASH)

    def show(line: str) -> None:
        last_lines.append(line)
        if verbose:
            print(line, end="", flush=True)
        elif line.startswith("note: "):
            note(line.removeprefix("note: ").rstrip())

    with TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        # A command line has no room for the names of many files.
        write_atomic(answer.with_name(REQUEST_NAME), json.dumps(request))
        status = run_relayed([__file__, str(answer), str(os.getpid())], show)
        if answer.exists():
            return json.loads(answer.read_bytes())
    # A child that heeds signal N exits with 128 + N. One that it kills has the status -N.
    if (number := -status if status < 0 else status - 128) in STOP_SIGNALS:
        raise BeseError(f"signal {number} stopped the run. Call fit with resume=True to go on.")
    raise RuntimeError(f"the run ended with status {status}, after:\n{''.join(last_lines)}")


def train_as_asked(request: dict[str, Any]) -> dict[str, Any]:
    """The child's work. Returns the fields of a FitResult, or "error" for a user's mistake."""
    from model.train.log import PrintMonitor
    from model.train.start import train_run

    out = Path(request["out"]) if "out" in request else None
    name, settings, resume = request.get("config"), request["settings"], request["resume"]
    try:
        with enough_cpu_memory():
            folder = train_run(
                name, settings, out, resume, [PrintMonitor()], Wish(**request["wish"])
            )
        return asdict(folder.saved_result()) | {"folder": str(folder.path)}
    except (BeseError, OSError) as error:
        return {"error": cause_of(error)}


def child_main(answer: str, caller: str) -> None:
    from model.train.log import forgive_lost_output

    collect_less()
    forgive_lost_output()
    stop_with(int(caller))
    # Outside the training loop, a signal leaves by way of the blocks that clean up.
    with on_stop_signals(lambda number: sys.exit(128 + number)):
        outcome = train_as_asked(json.loads(Path(answer).with_name(REQUEST_NAME).read_bytes()))
    write_atomic(Path(answer), json.dumps(outcome))


if __name__ == "__main__":
    child_main(*sys.argv[1:])
