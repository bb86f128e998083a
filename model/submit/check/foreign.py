"""The rules for a folder that other code wrote: what it states must agree and keep the caps."""

from pathlib import Path
from statistics import fmean

from model.config import MAX_SECONDS
from model.submit.check.findings import Finding, unchecked, verdict
from model.submit.check.folder import Submission, overtime
from model.submit.check.logs import TrainLog
from model.submit.tracks import NON_RECORD_TRACK


def rounds_to(value: float, claim: float) -> bool:
    """Whether `claim` is `value` as far as either is written out."""
    places = min(len(repr(number).partition(".")[2]) for number in (value, claim))
    return abs(value - claim) <= max(10.0 ** -max(places, 3), 1e-7)


class ForeignSubmission(Submission):
    byte_tolerance = 1e-3  # other scripts drop the last part of a window, and round what they print

    def __init__(self, path: Path) -> None:
        files = [f for f in sorted(path.rglob("*")) if f.suffix in (".log", ".txt") and f.is_file()]
        super().__init__(path, [log for log in map(TrainLog.read, files) if log.scores])

    def size(self) -> Finding:
        code = self.script.stat().st_size if self.script.is_file() else 0
        weights = [f for f in self.path.iterdir() if f.suffix in (".bin", ".pt", ".ptz")]
        faults = self.size_faults(code, min((f.stat().st_size for f in weights), default=0))
        most = max(size or 0 for size in self.stated_sizes().values())
        if not faults and not most:
            return unchecked("no size is stated")
        return verdict(faults, f"stated at most {most:,.0f} bytes; could not check the model's own")

    def checksums(self) -> Finding:
        return unchecked("the logs carry no checksums")

    def time(self) -> Finding:
        faults = []
        for log in self.logs:
            # The challenge's own script stops after the step in which the cap is passed.
            faults += overtime(log, MAX_SECONDS, 2 * (log.last(r"step_avg: ?#ms") or 0) / 1000)
        if faults and self.entry.track == NON_RECORD_TRACK:
            return Finding("SKIP", f"the non-record track has no time cap ({faults[0]})")
        return self.times(faults)

    def compare_claims(self, score: float) -> Finding:
        logged = [bpb for log in self.logs for _, bpb in log.scores]
        faults = [
            f"no log shows val_bpb {claim} of seed {seed}"
            for seed, claim in self.entry.seed_scores.items()
            if not any(rounds_to(bpb, claim) for bpb in logged)
        ]
        logged += [fmean(log.scores[-1][1] for log in self.logs)]
        logged += [fmean(min(bpb for _, bpb in log.scores) for log in self.logs)]
        if not (self.entry.seeds_agree or any(rounds_to(bpb, score) for bpb in logged)):
            faults.append(f"val_bpb {score} is neither in a log nor their mean")
        return verdict(faults, f"the logs show val_bpb {score}")
