"""A run's folder: its files, and the rule that no run overwrites another."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bese.errors import BeseError
from bese.files import (
    conforms,
    decode_text,
    read_json_object,
    read_text_file,
    shallow,
    write_atomic,
)
from model.config import Config
from model.settings import apply_settings, flatten_config, format_config, parse_config
from model.train.result import RunResult
from model.train.script import FREE_SETTINGS, READABLE_NAME, is_compact, readable_beside

# Settings that may still change while a run has no model file that counts.
UNTIL_FINISHED = ("export.max", "export.coder", "eval.", "train.precision")
LOCK_NAME = ".lock"


def logged_values(log: str, key: str) -> list[str]:
    """The different texts from `key:` to the end of its line. A resumed run may have several."""
    return list(dict.fromkeys(re.findall(rf"\b{key}:([^\r\n]*)", log)))


def choose_folder(out: Path | None, name: str, seed: int, resume: bool) -> Path:
    """`--out`, or logs/<run id>. With `--resume`, the newest run of this config and seed."""
    if out:
        return out
    if os.environ.get("RUN_ID"):
        return Path("logs", os.environ["RUN_ID"])
    stem = f"{name}-seed{seed}-"
    if not resume:
        return Path("logs", stem + time.strftime("%Y%m%d-%H%M%S"))
    earlier = [path for path in Path("logs").glob("*") if path.name.startswith(stem)]
    if not earlier:
        raise BeseError(f"--resume: there is no run in logs/{stem}*. Name its folder with --out.")
    return max(earlier)


@dataclass(frozen=True)
class Start:
    """Where, and with what code, a run was begun or resumed."""

    hardware: str
    sources_sha256: str


@dataclass
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        self.config = self.path / "config.toml"
        self.script = self.path / "train_gpt.py"
        self.readable = self.path / READABLE_NAME
        self.log = self.path / "train.log"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoint = self.path / "checkpoint.bin"
        self.starts = self.path / "starts.json"
        self.weights = self.path / "weights.bin"
        self.model = self.path / "model.bin"
        self.result = self.path / "result.json"

    def files(self) -> list[Path]:
        return [path for path in vars(self).values() if path != self.path]

    def saved_config(self) -> Config:
        return apply_settings(Config(), parse_config(read_text_file(self.config), str(self.config)))

    def saved_script(self) -> bytes:
        """Empty if the folder was copied without it."""
        return self.script.read_bytes() if self.script.is_file() else b""

    def saved_source(self) -> bytes:
        """The script as people read it. Empty if the folder lacks it."""
        script = self.saved_script()
        return readable_beside(self.script) if is_compact(script) else script

    def keep_readable(self, readable: bytes) -> None:
        """Empty if the script is not compact, or ran with no readable one beside it."""
        if readable:
            write_atomic(self.readable, readable)
        elif self.readable.exists() and not readable_beside(self.script):
            self.readable.unlink()

    def saved_result(self) -> RunResult:
        content = read_json_object(self.result)
        if content.get("version") == 1:  # which left this to the log
            logged = self.logged("sources_sha256") if self.log.is_file() else []
            content["code_versions"] = max(1, len(logged))
        return RunResult.from_json(content, self.result)

    def is_finished(self) -> bool:
        """It has a result, and the very model file that the result is of."""
        if not (self.result.exists() and self.model.is_file()):
            return False
        digest = hashlib.sha256(self.model.read_bytes()).hexdigest()
        return digest == self.saved_result().model_sha256

    def saved_metrics(self, skip_torn: bool = False) -> list[dict[str, Any]]:
        """A last row that a kill cut short is left out. With `skip_torn`, any such row is."""
        text = decode_text(self.metrics.read_bytes(), "replace") if self.metrics.exists() else ""
        rows = []
        for number, line in enumerate(text.split("\n")[:-1], 1):
            with suppress(ValueError):
                if conforms(row := shallow(json.loads, line), {"step": int}):
                    rows.append(row)
                    continue
            if line.strip() and not skip_torn:
                raise BeseError(f"{self.metrics} is damaged at line {number}. Delete that line.")
        return rows

    def logged(self, key: str) -> list[str]:
        return logged_values(self.log.read_text(encoding="utf-8", errors="replace"), key)

    def saved_starts(self) -> list[Start]:
        if self.starts.exists():
            starts: Any = read_json_object(self.starts).get("starts")
            if not conforms(starts, [{"hardware": str, "sources_sha256": str}]):
                raise BeseError(f"{self.starts} is damaged. Delete it.")
            return [Start(each["hardware"], each["sources_sha256"]) for each in starts]
        if not self.log.exists():
            return []
        kinds, codes = self.logged("hardware"), self.logged("sources_sha256")  # as in version 1
        return [Start(kind, code) for kind in kinds for code in codes]

    def trained_by(self) -> set[str]:
        return {start.sources_sha256 for start in self.saved_starts()}

    def save_starts(self, starts: list[Start]) -> None:
        write_atomic(self.starts, json.dumps({"starts": [*map(asdict, starts)]}) + "\n")

    def add_start(self, start: Start, first: bool) -> list[Start]:
        """Returns every start that has a part in this run."""
        starts = [start] if first else [*self.saved_starts(), start]
        self.save_starts(starts)
        return starts

    def has_weights(self) -> bool:
        return self.checkpoint.exists() or self.weights.exists()

    def lost_model(self) -> BeseError:
        """For a run that has a result, and is not finished."""
        state = "is not the file that the run wrote" if self.model.exists() else "is missing"
        remedy = "Resume the run or its sweep, or use `bese-lm export`: neither trains it again"
        if not self.has_weights():
            remedy = "The run kept no weights. Restore the file, or move the run away"
        return BeseError(f"{self.model} {state}. {remedy}.")

    def admit(self, config: Config, fingerprint: str, resume: bool) -> bool:
        """Refuse a folder that holds anything but this very run. True if the run is finished."""
        if self.path.exists() and not self.path.is_dir():
            raise BeseError(f"{self.path} is a file. Give --out a folder.")
        files = [path for path in self.files() if path.exists()]
        if not files:
            return False
        if not self.config.exists():
            raise BeseError(f"a run would overwrite {files[0]}. Choose another --out.")
        if not resume:
            raise BeseError(
                f"{self.path} already holds a run. Choose another --out, or add --resume."
            )
        saved, asked = flatten_config(self.saved_config()), flatten_config(config)
        changed = [k for k in asked if saved[k] != asked[k] and not k.startswith(FREE_SETTINGS)]
        # A run that was too slow to score keeps its checkpoint, and may be scored again.
        rescored = changed or saved["eval.batch_tokens"] != asked["eval.batch_tokens"]
        finished = self.is_finished() and not (rescored and self.checkpoint.exists())
        for key in changed:
            if finished or not key.startswith(UNTIL_FINISHED):
                exportable = finished and key.startswith(("export.", "eval."))
                hint = " `bese-lm export` changes that setting with no training." * exportable
                raise BeseError(
                    f"{self.path} holds another run: its {key} is {saved[key]!r}, not "
                    f"{asked[key]!r}. Resume with the same settings, or choose another --out.{hint}"
                )
        if self.result.exists() and not (finished or self.has_weights()):
            raise self.lost_model()
        if finished:
            self.require_data(self.saved_result().data_fingerprint, fingerprint)
        return finished

    def require_data(self, saved: object, fingerprint: str) -> None:
        if saved != fingerprint:
            raise BeseError(
                f"{self.path} holds a run on other shards, or shards of another tokenizer. "
                "Give the same --data, or choose another --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for this process, and clear the half-written files of a killed one."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / LOCK_NAME).acquire(blocking=False)
        except Timeout:
            raise BeseError(f"another run is using {self.path}. Choose another --out.") from None
        try:
            with held:
                for draft in self.drafts():
                    draft.unlink()
                yield
        finally:
            with suppress(OSError):
                (self.path / LOCK_NAME).unlink()

    def drafts(self) -> list[Path]:
        return [each for path in self.files() for each in self.path.glob(f".{path.name}.*.part")]

    def tidy(self) -> None:
        """Of a finished run, which may be read-only, or still be writing its weights."""
        if self.drafts():
            with suppress(BeseError, OSError), self.locked():
                pass

    def begin(self, config: Config, script: bytes, step: int, trained: bool) -> None:
        """Drop the metrics of steps and scores that will be redone, and lines that a kill tore."""
        rows = self.saved_metrics(skip_torn=True)
        rows = [row for row in rows if not trained or row["step"] < step or "train_loss" in row]
        log = self.log.read_bytes() if self.log.is_file() else b""
        self.result.unlink(missing_ok=True)
        if not step:  # nothing of an earlier start is left in this run
            self.log.unlink(missing_ok=True)
        elif log:
            os.truncate(self.log, log.rfind(b"\n") + 1)
        write_atomic(self.config, format_config(config))
        write_atomic(self.script, script)
        write_atomic(self.metrics, "".join(json.dumps(r) + "\n" for r in rows if r["step"] <= step))
