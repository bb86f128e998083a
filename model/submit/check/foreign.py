"""The rules for a folder that other code wrote: what it states must agree and keep the caps."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from model.config import MAX_BYTES, MAX_SECONDS
from model.submit.check.findings import Finding, unchecked, verdict
from model.submit.check.folder import Submission, find_file, overtime
from model.submit.check.logs import Score, TrainLog
from model.submit.leaderboard.fields import places_of
from model.submit.leaderboard.validation import BYTE_TOLERANCE
from model.submit.tracks import NON_RECORD_TRACK


def rounds_to(score: Score, claim: float) -> bool:
    """Whether `claim` is the score as far as either is written out."""
    places = min(score.places, places_of(claim))
    return abs(score.bpb - claim) <= max(10.0 ** -max(places, 3), 1e-7)


def mean_scores(logs: list[TrainLog]) -> Iterator[Score]:
    """Of each log's last and best score: over all logs, those that train, and those that don't."""
    scored = [log for log in logs if log.final_scores]
    trained = [log for log in scored if log.train_seconds]
    scoring = [log for log in scored if not log.train_seconds]
    for group in filter(None, (scored, trained, scoring)):
        last = [log.final_scores[-1] for log in group]
        best = [min(log.final_scores, key=lambda score: score.bpb) for log in group]
        for scores in (last, best):
            yield Score(fmean(each.bpb for each in scores), min(each.places for each in scores))


class ForeignSubmission(Submission):
    byte_tolerance = BYTE_TOLERANCE

    def __init__(self, path: Path) -> None:
        files = [f for f in sorted(path.rglob("*")) if f.suffix in (".log", ".txt") and f.is_file()]
        # A training log has no score if another log does the scoring.
        logs = [log for log in map(TrainLog.read, files) if log.scores or log.bytes_total]
        claims, script = (find_file(path, name) for name in ("submission.json", "train_gpt.py"))
        super().__init__(path, logs, claims, script)

    def size(self) -> Finding:
        """Scripts are often tidied after the run. That is a fault only if it breaks the cap."""
        code = self.script.stat().st_size if self.script.is_file() else 0
        weights = [f for f in self.path.iterdir() if f.suffix in (".bin", ".pt", ".ptz")]
        faults = self.size_faults(code + min((f.stat().st_size for f in weights), default=0))
        notes = list(self.entry.size_notes)
        most = max(size or 0 for size in self.stated_sizes().values())
        if stated := {log.bytes_code for log in self.logs if log.bytes_code} - {code}:
            changed = f"the code has {code:,} bytes on disk, not the {min(stated):,.0f} stated"
            total = max(
                (log.bytes_total or self.entry.bytes_largest or 0) + code - log.bytes_code
                for log in self.logs
                if log.bytes_code
            )
            if total > MAX_BYTES:
                faults.append(f"{changed}, which makes {total:,.0f}, over {MAX_BYTES:,}")
            notes.append(changed + ", but the total stays within the cap" * bool(most))
        if not faults and not most:
            return unchecked("; ".join(["no size is stated", *notes]))
        sound = [f"stated at most {most:,.0f} bytes", *notes, "could not check the model's own"]
        return verdict(faults, "; ".join(sound))

    def checksums(self) -> Finding:
        return unchecked("the logs carry no checksums")

    def time(self) -> Finding:
        faults = []
        for log in self.logs:
            # The challenge's own script stops after the step in which the cap is passed.
            faults += overtime(log, MAX_SECONDS, 2 * (log.step_seconds or 0))
        if faults and self.entry.track == NON_RECORD_TRACK:
            return Finding("SKIP", f"the non-record track has no time cap ({faults[0]})")
        return self.times(faults)

    def compare_claims(self, score: float) -> Finding:
        faults = self.score_faults(score, self.logs)
        clear = [log for log in self.logs if not log.scores_before_export]
        if not faults and self.score_faults(score, clear):
            return unchecked(f"val_bpb {score} is logged before the export, so it may be unrounded")
        seeds, sound = self.entry.seed_scores.values(), f"the logs show val_bpb {score}"
        if seeds and not self.entry.seeds_agree:
            sound += f", but its seeds average {fmean(seeds):.5f}"
        return verdict(faults, sound)

    def score_faults(self, score: float, logs: list[TrainLog]) -> list[str]:
        finals = [each for log in logs for each in log.final_scores]
        faults = [
            f"val_bpb {claim} of seed {seed} {self.source_of(claim, 'is in no log')}"
            for seed, claim in self.entry.seed_scores.items()
            if not any(rounds_to(each, claim) for each in finals)
        ]
        for claim, seeds in Counter(self.entry.seed_scores.values()).items():
            runs = {(x.path, y.run) for x in logs for y in x.final_scores if rounds_to(y, claim)}
            if 0 < len(runs) < seeds:
                faults.append(
                    f"val_bpb {claim} is given for {seeds} seeds, and logged for {len(runs)}"
                )
        shown = any(rounds_to(each, score) for each in (*finals, *mean_scores(logs)))
        if not (shown or self.entry.seeds_agree):
            source = self.source_of(score, "is neither a log's final score nor their mean")
            faults.append(f"val_bpb {score} {source}")
        return faults

    def source_of(self, claim: float, otherwise: str) -> str:
        """For a claim that is no final score."""
        for log in self.logs:
            finals = log.final_scores
            earlier = {bpb for _, bpb in log.scores} - {each.bpb for each in finals}
            if any(rounds_to(Score(bpb, places_of(bpb)), claim) for bpb in earlier):
                true = f"scores {finals[-1].bpb}" if finals else "is not scored"
                return (
                    "is from training or from before rounding: "
                    f"in {log.path.name} the exported model {true}"
                )
        return otherwise
