"""Checking a submission folder: one finding a rule, then whether it can enter the leaderboard."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import bese
from bese.data.dataset import open_dataset
from bese.errors import BeseError
from model.export.modelfile import OtherNetworkError
from model.submit.check.findings import Finding, unchecked
from model.submit.check.folder import Submission
from model.submit.check.foreign import ForeignSubmission
from model.submit.check.model import ModelChecks, ScoringProgress, attempt, lossless
from model.submit.check.packed import PackedSubmission, is_packed
from model.submit.leaderboard.validation import is_official_count
from model.submit.origin import is_our_code
from model.submit.tracks import NON_RECORD_TRACK, is_eight_h100s
from model.world import World

NETWORK_RULES = ("causal", "sums to 1", "compression")


def stated_lossless(folder: Submission) -> Finding:
    """For a folder with no model file that we can read."""
    if folder.entry.lossless is False:
        return Finding("FAIL", f"{folder.entry.path.name} describes a lossy tokenizer")
    for path in sorted(folder.path.glob("*.json")):
        with suppress(BeseError):
            if bese.load(path).kind in ("bese-lossy", "classic"):
                return Finding("FAIL", f"{path.name} is a lossy tokenizer")
    return unchecked("that needs the tokenizer and the text that were scored")


def open_submission(path: Path, data: Path | None) -> Submission:
    if not path.is_dir():
        raise BeseError(f"{path} is not a folder. Name a submission folder.")
    if data:
        open_dataset(data, need_train=False)  # a wrong --data is no fault of the submission
    return PackedSubmission(path) if is_packed(path) else ForeignSubmission(path)


def check_rules(
    folder: Submission, data: Path | None, world: World, progress: ScoringProgress
) -> Iterator[tuple[str, Finding]]:
    yield "files", folder.files()
    yield "size", folder.size()
    yield "checksums", folder.checksums()
    if isinstance(folder, PackedSubmission) and folder.same_program:
        yield "one program", folder.same_program
    yield "time", folder.time()
    yield "logs", folder.agreement()
    yield "byte count", folder.byte_count()
    if isinstance(folder, PackedSubmission) and folder.has_model:
        yield from model_rules(folder, data, world, progress)
    else:
        yield "lossless", stated_lossless(folder)
        yield from skip_model("there is no bese model file, and the folder's own code is never run")


def skip_model(reason: str) -> list[tuple[str, Finding]]:
    return [(rule, unchecked(reason)) for rule in (*NETWORK_RULES, "score")]


def model_rules(
    folder: PackedSubmission, data: Path | None, world: World, progress: ScoringProgress
) -> Iterator[tuple[str, Finding]]:
    """Our code runs the model, so a pass counts only if the folder's code is ours."""

    def open_model() -> ModelChecks | str:
        try:
            return ModelChecks(folder.model, folder.model_log, world)
        except OtherNetworkError as error:
            return str(error)

    try:
        model = world.on_all(open_model)
    except BeseError as error:
        yield "model file", Finding("FAIL", str(error))
        yield "lossless", stated_lossless(folder)
        yield from skip_model("the model file does not open")
        return
    yield "lossless", attempt(lambda: lossless(folder.model, folder.model_log))
    if isinstance(model, str):
        yield from skip_model(model)
        return
    rules = model.causal, model.normalized, model.compression
    findings = [attempt(rule) for rule in rules]
    no_data = unchecked("give --data the validation shards to score the model again")
    score = attempt(lambda: model.rescore(data, progress)) if data else no_data
    tied = is_our_code(folder.source())
    untied = unchecked("train_gpt.py is not the code that bese generates")
    if score.status == "FAIL" and not tied:
        hint = "If train_gpt.py scores in a way of its own, run it with --score"
        score = Finding("FAIL", f"{score.detail}. {hint}")
    for rule, finding in zip(NETWORK_RULES, findings, strict=True):
        yield rule, finding if tied or finding.status == "FAIL" else untied
    yield "score", score


def leaderboard_fitness(
    folder: Submission, findings: dict[str, Finding]
) -> tuple[bool | None, str]:
    """True, False, or None where the files do not say; and the reasons."""
    failed = any(finding.status == "FAIL" for finding in findings.values())
    skipped = [rule for rule, finding in findings.items() if finding.status == "SKIP"]
    entry, against, unknown = folder.entry, ["a rule fails"] * failed, folder.doubts()
    counts = [is_official_count(count) for _, count in folder.implied_bytes()]
    if entry.official_validation is False or not all(counts):
        against.append("it is not scored on the challenge's full validation set")
    elif not counts:
        unknown.append("the logs do not show which text was scored")
    if entry.hardware is None:
        unknown.append("no hardware is stated")
    elif not is_eight_h100s(entry.hardware):
        against.append(f"it ran on {entry.hardware}, not on 8 H100s (SXM)")
    if entry.track == NON_RECORD_TRACK and not against:
        against.append("it is entered on the non-record track")
    if folder.has_model and {*skipped} & {*NETWORK_RULES}:
        unknown.append(f"its own network was not checked ({', '.join(skipped)})")
    if against:
        return False, "not fit: " + "; ".join(against)
    if unknown:
        return None, "cannot tell: " + "; ".join(unknown)
    left = f"; not checked: {', '.join(skipped)}" * bool(skipped)
    return True, f"fit, as far as checked: the full validation set, on 8 H100s{left}"


def check_submission(
    folder: Submission,
    data: Path | None,
    world: World,
    progress: ScoringProgress,
    show: Callable[[str, Finding], None],
) -> dict[str, Any]:
    """The report, as `--json` prints it. `show` gets each finding as it is made."""
    findings = {}
    for rule, finding in check_rules(folder, data, world, progress):
        findings[rule] = finding
        show(rule, finding)
    failed = world.on_first(lambda: any(each.status == "FAIL" for each in findings.values()))
    fit, reasons = leaderboard_fitness(folder, findings)
    rules = [{"rule": rule} | asdict(finding) for rule, finding in findings.items()]
    return {"passed": not failed, "rules": rules, "leaderboard": {"fit": fit, "detail": reasons}}
