"""The rules that a submission's files can show. Nothing in the folder is imported or run."""

import hashlib
import math
from pathlib import Path
from statistics import fmean
from typing import Any

from bese.data.official import OFFICIAL_VAL_BYTES
from bese.errors import BeseError
from model.config import MAX_BYTES, MAX_SECONDS
from model.export.modelfile import MODEL_FORMAT
from model.submit.logs import TrainLog
from model.submit.records import NON_RECORD_TRACK, Entry, read_entry
from model.submit.rules import Finding, unchecked, verdict
from model.submit.script import STAMP
from model.submit.statistics import summarize
from model.train.folder import logged_values, read_json_object

NO_LOGS = "no log has the usual lines"


def start_of(path: Path, size: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def differs(claim: Any, logged: float | None, tolerance: float) -> bool:
    known = isinstance(claim, int | float) and logged is not None
    return not (known and abs(claim - logged) <= tolerance)


def rounds_to(value: float, claim: float) -> bool:
    """Whether `claim` is `value` as far as either is written out."""
    places = min(len(repr(number).partition(".")[2]) for number in (value, claim))
    return abs(value - claim) <= max(10.0 ** -max(places, 3), 1e-7)


class Submission:
    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise BeseError(f"{path} is not a folder. Name a submission folder.")
        self.path, self.script, self.model = path, path / "train_gpt.py", path / "model.bin"
        self.claims: dict[str, Any] = {}
        self.entry, self.unreadable = Entry(path), None
        if (metadata := path / "submission.json").is_file():
            try:
                self.claims, self.entry = read_json_object(metadata), read_entry(metadata)
            except BeseError as error:
                self.unreadable = str(error)
        files = [f for f in sorted(path.rglob("*")) if f.suffix in (".log", ".txt") and f.is_file()]
        # Any one sign is enough, so that removing another does not relax the check.
        self.ours = (
            "bese_version" in self.claims
            or STAMP.encode() in start_of(self.script, 1024)
            or start_of(self.model, 8) == MODEL_FORMAT.magic
        )
        self.has_model = self.ours and self.model.is_file()
        if self.ours:  # running the script in the folder leaves logs of its own, further down
            files = [file for file in files if file.parent == path and file.suffix == ".log"]
        self.logs = [log for log in map(TrainLog.read, files) if log.scores or self.ours]
        self.by_seed = {log.word("seed"): log for log in self.logs}
        table = self.claims.get("seed_results") if self.ours else None
        rows = table.items() if isinstance(table, dict) else []
        self.seed_claims = {seed: row if isinstance(row, dict) else {} for seed, row in rows}
        self.model_log = self.by_seed.get(str(self.claims.get("model_seed")))

    def files(self) -> Finding:
        names = ["README.md", "submission.json", "train_gpt.py", *["model.bin"] * self.ours]
        faults = [f"{name} is missing" for name in names if not (self.path / name).is_file()]
        faults += [self.unreadable] if self.unreadable else []
        missing = [seed for seed in self.seed_claims if seed not in self.by_seed]
        faults += [f"the log of seed {seed} is missing" for seed in missing]
        if not self.logs and not missing:
            faults.append("a training log is missing")
        return verdict(faults, f"{', '.join(names)} and {len(self.logs)} log(s)")

    def size(self) -> Finding:
        sizes = {log.path.name: log.bytes_total for log in self.logs}
        sizes["submission.json"] = self.entry.bytes_largest or self.entry.bytes_total
        code = self.script.stat().st_size if self.script.is_file() else 0
        weights = [f for f in self.path.iterdir() if f.suffix in (".bin", ".pt", ".ptz")]
        model = min((file.stat().st_size for file in weights), default=0)
        if self.ours:
            code = sum(file.stat().st_size for file in self.path.glob("*.py"))
            model = self.model.stat().st_size if self.model.is_file() else 0
        sizes["the size on disk"] = code + model
        faults = [
            f"{source} gives {size:,.0f} bytes, over {MAX_BYTES:,}"
            for source, size in sizes.items()
            if size and size > MAX_BYTES
        ]
        logged_code = {log.bytes_code for log in self.logs if log.bytes_code}
        if self.ours:
            logged_code.add(self.entry.bytes_code or 0)
        if logged_code - {code}:
            stated = max(logged_code - {code})
            faults.append(f"the code has {code:,} bytes on disk, not the {stated:,.0f} stated")
        if self.ours:
            logged = self.model_log.bytes_total if self.model_log else None
            if self.model_log and differs(code + model, logged, 0):
                faults.append(f"{code + model:,} bytes on disk are not what is logged")
            if differs(self.claims.get("bytes_total"), code + model, 0):
                faults.append(f"{code + model:,} bytes on disk are not bytes_total")
            return verdict(faults, f"{code + model:,} bytes on disk, as logged, of {MAX_BYTES:,}")
        del sizes["the size on disk"]
        if not faults and not any(sizes.values()):
            return unchecked("no size is stated")
        most = max(size or 0 for size in sizes.values())
        return verdict(faults, f"stated at most {most:,.0f} bytes; could not check the model's own")

    def identity(self) -> Finding:
        if not self.ours or not self.logs:
            return unchecked("the logs carry no checksums")
        faults = []
        for path, key, logs in (
            (self.script, "code_sha256", self.logs),
            (self.model, "model_sha256", [self.model_log] if self.model_log else []),
        ):
            digest = hashlib.sha256(start_of(path, -1)).hexdigest()
            if {self.claims.get(key) == digest, *(log.word(key) == digest for log in logs)} != {
                True
            }:
                faults.append(f"{path.name} does not have the logged checksum")
        mixed = [log for log in self.logs if len(logged_values(log.text, "sources_sha256")) > 1]
        faults += [f"{log.path.name} shows a run resumed with different code" for log in mixed]
        return verdict(faults, "train_gpt.py and model.bin have the logged checksums")

    def time(self) -> Finding:
        faults = []
        for log in self.logs:
            own_cap = log.last(r"max_wallclock_seconds:#") if self.ours else None
            cap = min(MAX_SECONDS, own_cap or MAX_SECONDS)
            # The challenge's own script stops after the step in which the cap is passed.
            grace = 0 if self.ours else 2 * (log.last(r"step_avg: ?#ms") or 0) / 1000
            for what, seconds, limit, slack in (
                ("training", log.train_seconds, cap, grace),
                ("scoring", log.eval_seconds, MAX_SECONDS, 0),
            ):
                if seconds is None and self.ours:
                    faults.append(f"{log.path.name} has no time for {what}")
                elif seconds is not None and seconds > limit + slack:
                    faults.append(f"{log.path.name}: {what} took {seconds:.1f} s, over {limit:g}")
        trained = [log.train_seconds for log in self.logs if log.train_seconds is not None]
        scored = [log.eval_seconds for log in self.logs if log.eval_seconds is not None]
        if not faults and not trained:
            return unchecked("no log gives train_time")
        if faults and not self.ours and self.entry.track == NON_RECORD_TRACK:
            return Finding("SKIP", f"the non-record track has no time cap ({faults[0]})")
        scoring = f"scoring {max(scored):.1f} s" if scored else "could not check scoring"
        return verdict(faults, f"training took at most {max(trained, default=0):.1f} s, {scoring}")

    def agreement(self) -> Finding:
        if not self.logs:
            return unchecked(NO_LOGS)
        if self.entry.val_bpb is None:
            return Finding("FAIL", "submission.json gives no clear score")
        if self.ours:
            return verdict(self.disagreements(), "every figure in submission.json is in the logs")
        logged = [bpb for log in self.logs for _, bpb in log.scores]
        faults = [
            f"no log shows val_bpb {score} of seed {seed}"
            for seed, score in self.entry.seed_scores.items()
            if not any(rounds_to(bpb, score) for bpb in logged)
        ]
        logged += [fmean(log.scores[-1][1] for log in self.logs)]
        logged += [fmean(min(bpb for _, bpb in log.scores) for log in self.logs)]
        backed = self.entry.seeds_agree or any(rounds_to(x, self.entry.val_bpb) for x in logged)
        if not backed:
            faults.append(f"val_bpb {self.entry.val_bpb} is neither in a log nor their mean")
        return verdict(faults, f"the logs show val_bpb {self.entry.val_bpb}")

    def disagreements(self) -> list[str]:
        """Between one of our submission.json files and its logs."""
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
                ("train_seconds", log.last(r"train_time:#ms"), 2),
                ("eval_seconds", log.last(r"eval_time:#ms"), 2),
            ):
                unit = 1000 if key.endswith("seconds") else 1
                in_units = None if logged is None else logged / unit
                figures.append((f"{key} of seed {seed}", row.get(key), in_units, tolerance / unit))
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

    def implied_bytes(self) -> list[tuple[TrainLog, float]]:
        """bpb = loss * tokens / (ln 2 * bytes), solved for the bytes."""
        return [
            (log, log.scores[-1][0] * log.val_tokens / (math.log(2) * log.scores[-1][1]))
            for log in self.logs
            if log.val_tokens and log.scores and log.scores[-1][1]
        ]

    def byte_count(self) -> Finding:
        implied = self.implied_bytes()
        if not implied:
            return unchecked("no log gives loss, bpb and the number of validation tokens")
        faults = []
        for log, count in implied:
            expected = log.last(r"val_bytes:#") or OFFICIAL_VAL_BYTES
            # Other scripts drop the last part of a window, and round what they print.
            if abs(count - expected) > expected * (1e-6 if self.ours else 1e-3):
                faults.append(
                    f"loss, tokens and bpb in {log.path.name} imply {count:,.0f} bytes, "
                    f"not {expected:,.0f}"
                )
        return verdict(faults, f"loss, tokens and bpb imply {implied[0][1]:,.0f} bytes")
