"""Reading a submission.json, in any of the spellings that the challenge's entries use."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

from model.config import MAX_BYTES
from model.submit.leaderboard.fields import (
    Fields,
    as_count,
    as_flag,
    as_number,
    as_score,
    as_text,
    first,
    read_fields,
)
from model.submit.tracks import NON_RECORD_TRACK, RECORD_TRACK

# Each in order of preference.
NAME_KEYS = ("name", "run_name", "submission_name", "title")
SCORE_KEYS = ("val_bpb", "mean_val_bpb", "val_bpb_mean", "mean_bpb")
LOSS_KEYS = ("val_loss", "mean_val_loss", "val_loss_mean", "mean_val_loss_nats", "val_loss_nats")
STD_KEYS = ("val_bpb_std", "std_val_bpb", "std_bpb")
SIZE_KEYS = (
    "bytes_total",
    "total_artifact_bytes",
    "total_bytes",
    "artifact_bytes_max",
    "artifact_bytes",
    "artifact_size_bytes",
)
CODE_KEYS = ("bytes_code", "code_bytes")
HARDWARE_KEYS = ("hardware", "gpu", "platform")

ROUNDING = 1e-4  # scores are commonly given to four places


@dataclass(frozen=True)
class Entry:
    """What a file claims. A field is None where the file does not clearly say."""

    path: Path
    kind: str = "submission"  # or "run" or "sweep"
    name: str | None = None
    author: str | None = None
    date: str | None = None
    track: str | None = None
    hardware: str | None = None
    val_bpb: float | None = None
    val_bpb_std: float | None = None
    val_loss: float | None = None
    seed_scores: dict[str, float] = field(default_factory=dict)  # bpb by seed
    seed_count: int | None = None
    bytes_total: int | None = None
    bytes_largest: int | None = None  # of the stated sizes, each seed's included
    bytes_code: int | None = None
    lossless: bool | None = None
    official_validation: bool | None = None
    val_text_id: str | None = None
    val_bytes: int | None = None
    data: str | None = None
    code_sha256: str | None = None
    recipe: tuple[str, str] | None = None  # a run's code and data; None if it can join no sweep
    bese_version: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def over_cap(self) -> bool:
        return (self.bytes_largest or 0) > MAX_BYTES

    @property
    def seeds_agree(self) -> bool:
        """Whether the score is the mean of the seeds' scores."""
        if self.val_bpb is None or not self.seed_scores:
            return False
        return abs(mean(self.seed_scores.values()) - self.val_bpb) <= ROUNDING


def read_entry(path: Path) -> Entry:
    """Raises BeseError only if the file is not a readable JSON object."""
    return parse_entry(path, read_fields(path))


def parse_entry(path: Path, fields: Fields) -> Entry:
    seeds = seed_table(fields)
    scores = {seed: as_score(first(row, SCORE_KEYS)) for seed, row in seeds.items()}
    seed_scores = {seed: score for seed, score in scores.items() if score}
    seed_count = count_seeds(fields, len(seeds))
    complete = bool(seed_scores) and len(seed_scores) == seed_count
    score, score_note = find_score(fields, list(seed_scores.values()) if complete else [])
    size, largest, size_note = find_size(fields, list(seeds.values()))
    lossless, lossy_note = find_lossless(fields)
    track = as_text(fields.get("track")) or (fields.get("non_record_reason") and NON_RECORD_TRACK)
    start_note = "it starts from another run's weights" if fields.get("init_from") else None
    return Entry(
        path=path,
        name=as_text(first(fields, NAME_KEYS)),
        author=as_text(first(fields, ("author", "github_id"))),
        date=as_text(fields.get("date")),
        track=standard_track(track) if track else None,
        hardware=as_text(first(fields, HARDWARE_KEYS)),
        val_bpb=score,
        val_bpb_std=as_score(first(fields, STD_KEYS)),
        val_loss=as_score(first(fields, LOSS_KEYS)),
        seed_scores=seed_scores,
        seed_count=seed_count,
        bytes_total=size,
        bytes_largest=largest,
        bytes_code=as_count(first(fields, CODE_KEYS)),
        lossless=lossless,
        official_validation=as_flag(fields.get("official_validation")),
        val_text_id=as_text(fields.get("val_text_id")),
        val_bytes=as_count(fields.get("val_bytes")),
        data=as_text(fields.get("data")),
        code_sha256=as_text(fields.get("code_sha256")),
        bese_version=as_text(fields.get("bese_version")),
        notes=tuple(note for note in (score_note, size_note, lossy_note, start_note) if note),
    )


def standard_track(spelling: str) -> str:
    words = re.sub(r"[\s_-]+", "_", spelling.lower()).removeprefix("track_")
    if re.search(r"non_?record", words):
        return NON_RECORD_TRACK
    return RECORD_TRACK if re.fullmatch(r"(record_)?10_?min_16_?mb|record", words) else words


def seed_table(fields: Fields) -> dict[str, Fields]:
    """Each seed's own fields, from a table by seed, a list of rows, or a list beside `seeds`."""
    seeds, results = fields.get("seeds"), first(fields, ("seed_results", "seed_scores", "seeds"))
    if isinstance(results, dict):
        pairs = list(results.items())
    elif isinstance(results, list) and all(isinstance(r, dict) and "seed" in r for r in results):
        pairs = [(row["seed"], row) for row in results]
    elif isinstance(results, list) and isinstance(seeds, list) and results is not seeds:
        pairs = list(zip(seeds, results, strict=True)) if len(seeds) == len(results) else []
    else:
        pairs = []
    # A table by seed may also hold rows such as "mean", which are no seeds.
    labelled = [(re.fullmatch(r"(?:seed|s)?[ _-]?(\d+)", str(seed)), row) for seed, row in pairs]
    rows = [(label[1], row) for label, row in labelled if label]
    if len(dict(rows)) < len(rows):
        return {}
    return {seed: row if isinstance(row, dict) else {"val_bpb": row} for seed, row in rows}


def count_seeds(fields: Fields, with_results: int) -> int | None:
    seeds = fields.get("seeds")
    listed = len(set(map(str, seeds))) if isinstance(seeds, list) else 0
    stated = as_count(first(fields, ("n_seeds", "num_seeds"))) or 0
    return max(with_results, listed, stated, int(fields.get("seed") is not None)) or None


def find_score(fields: Fields, seed_scores: list[float]) -> tuple[float | None, str | None]:
    """The score, and a note on it. Losses, names and scores of other passes are never used."""
    stated, of_seeds = first(fields, SCORE_KEYS), mean(seed_scores) if seed_scores else None
    if stated is None:
        if of_seeds:
            return of_seeds, "the score is the mean of its seeds"
        return None, "no clear score: it states no val_bpb"
    score = as_score(stated)
    if score is None:
        return None, "no clear score: its val_bpb is not one positive number"
    if of_seeds and abs(of_seeds - score) > ROUNDING:
        return score, f"its seeds average {of_seeds:.5f}"
    return score, None


def find_size(fields: Fields, seeds: list[Fields]) -> tuple[int | None, int | None, str | None]:
    """The size to show, the largest size stated anywhere, and a note."""
    of_seeds = max((as_count(first(row, SIZE_KEYS)) or 0 for row in seeds), default=0)
    stated, note = first(fields, SIZE_KEYS), None
    size = as_count(stated) if stated is not None else of_seeds or None
    if stated is not None and size is None:
        note = "its size is not a whole number of bytes"
    elif size is None and (average := as_number(fields.get("artifact_bytes_mean"))):
        size = as_count(average // 1) if average < 2**53 else None
        note = "the size is a mean over seeds" if size else None
    largest = max(size or 0, of_seeds, as_count(fields.get("artifact_bytes_max")) or 0)
    return size, largest or None, note


def find_lossless(fields: Fields) -> tuple[bool | None, str | None]:
    """The `lossless` key, or failing that, what the `tokenizer` key says.

    Every file that this package writes has the first. A BESE tokenizer without it is therefore the
    published one, whose alphabet drops case and most punctuation.
    """
    if (stated := as_flag(fields.get("lossless"))) is not None:
        return stated, None
    tokenizer = (as_text(fields.get("tokenizer")) or "").lower()
    if re.search(r"(?<!not )(?<!non-)lossless|(not |non-)lossy", tokenizer):
        return True, None
    if re.search(r"lossy|lossless", tokenizer):
        return False, None
    if re.search(r"\bbese\b", tokenizer):
        return False, "the published BESE alphabet drops case and most punctuation"
    return None, None
