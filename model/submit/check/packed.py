"""The rules for a folder that `pack` wrote: every figure must be in the logs, exactly."""

import hashlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from bese.errors import BeseError
from bese.text_files import read_json_object
from model.config import MAX_BYTES, MAX_SECONDS
from model.export.modelfile import MODEL_FORMAT
from model.submit.check.compact import one_program
from model.submit.check.findings import Finding, unchecked, verdict
from model.submit.check.folder import Submission, find_file, overtime
from model.submit.check.logs import TrainLog
from model.submit.departures import departures
from model.submit.script import STAMP, script_settings, script_with
from model.submit.statistics import summarize
from model.train.folder import logged_values
from model.train.identity import (
    FREE_SETTINGS,
    READABLE_NAME,
    is_compact,
    plain_source,
    readable_beside,
)


def start_of(path: Path, size: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def differs(claim: Any, logged: float | None, tolerance: float) -> bool:
    known = isinstance(claim, int | float) and logged is not None
    return not (known and abs(claim - logged) <= tolerance)


def read_claims(file: Path) -> dict[str, Any]:
    with suppress(BeseError, OSError):  # the rule on files reports it
        return read_json_object(file)
    return {}


def is_packed(folder: Path) -> bool:
    """Any one sign is enough, so that removing another does not relax the check."""
    claims, script = (find_file(folder, name) for name in ("submission.json", "train_gpt.py"))
    return (
        "bese_version" in read_claims(claims)
        or STAMP.encode() in start_of(script, 1024)
        or is_compact(start_of(script, 1024))
        or start_of(folder / "model.bin", 8) == MODEL_FORMAT.magic
    )


class PackedSubmission(Submission):
    byte_tolerance = 1e-6

    def __init__(self, path: Path) -> None:
        # Running the script in the folder leaves logs of its own, further down.
        logs = [TrainLog.read(file) for file in sorted(path.glob("*.log")) if file.is_file()]
        self.model, self.claims = path / "model.bin", read_claims(path / "submission.json")
        super().__init__(path, logs, path / "submission.json", path / "train_gpt.py", self.model)
        self.has_model = self.model.is_file()
        self.readable = path / READABLE_NAME
        self.compact = is_compact(start_of(self.script, 1024))
        self.by_seed = {log.word("seed"): log for log in self.logs}
        table = self.claims.get("seed_results")
        rows = table.items() if isinstance(table, dict) else []
        self.seed_claims = {seed: row if isinstance(row, dict) else {} for seed, row in rows}
        self.model_log = self.by_seed.get(str(self.claims.get("model_seed")))

    @cached_property
    def same_program(self) -> Finding | None:
        """Only for a folder that has, or should have, two scripts."""
        two = self.compact or (self.script.is_file() and self.readable.exists())
        return one_program(self.script, self.readable) if two else None

    def source(self) -> bytes:
        """The readable script stands for the compact one only if they are one program."""
        same = self.same_program and self.same_program.status == "PASS"
        return readable_beside(self.script) if same else start_of(self.script, -1)

    def missing_logs(self) -> list[str]:
        missing = [seed for seed in self.seed_claims if seed not in self.by_seed]
        return [f"the log of seed {seed} is missing" for seed in missing] or super().missing_logs()

    def script_of(self, log: TrainLog) -> bytes:
        """As that seed ran it: it may have had free settings of its own."""
        script = start_of(self.script, -1)
        own = self.seed_claims.get(log.word("seed"), {}).get("settings")
        free = isinstance(own, dict) and all(key.startswith(FREE_SETTINGS) for key in own)
        return (script_with(script, own or {}) if free else None) or script

    def code_differs(self, log: TrainLog, code: int) -> bool:
        return log.bytes_code != code + len(self.script_of(log)) - len(start_of(self.script, -1))

    def size(self) -> Finding:
        counted = {*self.path.glob("*.py")} - {self.readable if self.compact else None}
        code = sum(file.stat().st_size for file in counted)
        model = self.model.stat().st_size if self.model.is_file() else 0
        faults = self.size_faults(code + model)
        logged = [log.bytes_code for log in self.logs if self.code_differs(log, code)]
        if wrong := {self.entry.bytes_code or 0, *filter(None, logged)} - {code}:
            faults.append(f"the code has {code:,} bytes on disk, not the {max(wrong):,.0f} stated")
        if self.model_log and code + model != self.model_log.bytes_total:
            faults.append(f"{code + model:,} bytes on disk are not what is logged")
        if code + model != self.claims.get("bytes_total"):
            faults.append(f"{code + model:,} bytes on disk are not bytes_total")
        return verdict(faults, f"{code + model:,} bytes on disk, as logged, of {MAX_BYTES:,}")

    def checksums(self) -> Finding:
        if not self.logs:
            return unchecked("the logs carry no checksums")
        faults, script, model = [], start_of(self.script, -1), start_of(self.model, -1)
        model_logs = [self.model_log] if self.model_log else []
        for path, key, content, logged in (
            (self.script, "code_sha256", script, [(log, self.script_of(log)) for log in self.logs]),
            (self.model, "model_sha256", model, [(log, model) for log in model_logs]),
        ):
            stated = [(self.claims.get(key), content)]
            stated += [(log.word(key), file) for log, file in logged]
            if any(digest != hashlib.sha256(file).hexdigest() for digest, file in stated):
                faults.append(f"{path.name} does not have the logged checksum")
        if faults and script != plain_source(script):
            faults.append("train_gpt.py was saved with CRLF line ends or a byte-order mark")
        mixed = [log for log in self.logs if len(logged_values(log.text, "sources_sha256")) > 1]
        faults += [f"{log.path.name} shows a run resumed with different code" for log in mixed]
        sound = ["train_gpt.py and model.bin have the logged checksums", *self.doubts()]
        return verdict(faults, "; ".join(sound))

    def doubts(self) -> list[str]:
        script = start_of(self.script, -1)
        return [*dict.fromkeys(each for log in self.logs for each in departures(script, log.text))]

    def time(self) -> Finding:
        faults = []
        for log in self.logs:
            own_cap = log.last(r"max_wallclock_seconds:#") or MAX_SECONDS
            faults += overtime(log, min(own_cap, MAX_SECONDS))
            for what, seconds in (("training", log.train_seconds), ("scoring", log.eval_seconds)):
                faults += [f"{log.path.name} has no time for {what}"] * (seconds is None)
        with suppress(BeseError, OSError):  # other rules report a script that cannot be read
            if script_settings(self.script)["train.init_from"]:
                faults.append("train_gpt.py starts from another run's weights")
        if warm := [log.path.name for log in self.logs if log.word("init_from")]:
            faults.append(
                f"by {', '.join(warm)}, training began from another run's weights "
                "(--init-from), so its training time is not the whole"
            )
        return self.times(faults)

    def compare_claims(self, score: float) -> Finding:
        return verdict(self.disagreements(), "every figure in submission.json is in the logs")

    def disagreements(self) -> list[str]:
        finals = {seed: log.scores[-1] for seed, log in self.by_seed.items() if log.scores}
        seeds = self.claims.get("seeds")
        listed = sorted(map(str, seeds)) if isinstance(seeds, list) else []
        if not listed == sorted(self.seed_claims) == sorted(map(str, finals)) or not listed:
            return ["the seeds in submission.json are not those of the finished logs"]
        if len(self.logs) > len(listed) or self.model_log is None:
            return ["the logs are not one for each seed"]
        scores = summarize([bpb for _, bpb in finals.values()])
        figures: list[tuple[str, Any, float | None, float]] = [
            ("val_bpb", self.claims.get("val_bpb"), scores.mean, 1e-7),
            ("val_loss", self.claims.get("val_loss"), fmean(x for x, _ in finals.values()), 1e-7),
            ("val_bpb_std", self.claims.get("val_bpb_std") or 0, scores.std or 0, 1e-7),
        ]
        faults = []
        for seed, row in self.seed_claims.items():
            log = self.by_seed[seed]
            for key, logged, tolerance in (
                ("val_loss", finals[seed][0], 1e-7),
                ("val_bpb", finals[seed][1], 1e-7),
                ("bytes_total", log.bytes_total, 0),
                ("steps", log.last(r"finished steps:#"), 0),
                ("train_seconds", log.seconds("train_time"), 0.002),
                ("eval_seconds", log.eval_seconds, 0.002),
            ):
                figures.append((f"{key} of seed {seed}", row.get(key), logged, tolerance))
            for key in ("val_tokens", "val_bytes", "lossless", "official_validation"):
                if log.word(key) != str(self.claims.get(key)):
                    faults.append(f"{key} is not that of {log.path.name}")
            kinds = str(self.claims.get("hardware")).split("; ")
            if not set() < set(logged_values(log.text, "hardware")) <= set(kinds):
                faults.append(f"hardware is not that of {log.path.name}")
        return faults + [
            f"{name} is {claim!r} in submission.json, and {logged} by the logs"
            for name, claim, logged, tolerance in figures
            if differs(claim, logged, tolerance)
        ]
