"""Sorting entries into groups whose scores mean the same, and ranking each group."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bese.errors import BeseError
from bese.files import real_path
from model.submit.leaderboard.entries import collect_entries, share_a_run
from model.submit.leaderboard.records import ROUNDING, Entry
from model.submit.leaderboard.significance import Comparison, compare
from model.submit.leaderboard.table import TABLE
from model.submit.tracks import FINAL_RECORD_BPB, NON_RECORD_TRACK, RECORD_TRACK, filed_track

OFFICIAL = "official"


@dataclass(frozen=True)
class Group:
    track: str | None
    validation: str  # OFFICIAL, or an id of the text that was scored
    lossy: bool


@dataclass(frozen=True)
class Row:
    entry: Entry
    rank: int | None  # None with no clear score, or over the cap
    comparison: Comparison | None
    caveat: str | None = None  # on a win

    @property
    def flags(self) -> list[str]:
        entry = self.entry
        raised = {
            "lossy": entry.lossless is False,
            "over_cap": entry.over_cap,
            "no_score": entry.val_bpb is None,
            "no_size": entry.bytes_total is None,
            "no_model": entry.no_model,
        }
        return [flag for flag, holds in raised.items() if holds]


Leaderboard = dict[Group, list[Row]]


def build_leaderboard(paths: Sequence[Path], against: Path | None = None) -> Leaderboard:
    entries = collect_entries([*paths, against] if against else paths)
    chosen = find_record(against, entries) if against else None
    named = set(map(real_path, paths))
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.val_bpb or math.inf, str(entry.path))):
        groups[group_of(entry)].append(entry)

    def row(entry: Entry, peers: list[Entry]) -> Row:
        tested = entry.val_bpb is not None and entry is not chosen and is_challenger(entry, named)
        comparison = challenge(entry, peers, chosen) if tested else None
        caveat = doubt_on_win(entry, peers, chosen) if comparison and comparison.beats else None
        return Row(entry, rank_of(entry, peers), comparison, caveat)

    order = sorted(groups, key=group_order)
    return {group: [row(entry, groups[group]) for entry in groups[group]] for group in order}


def group_of(entry: Entry) -> Group:
    """An entry that says nothing of its text was scored on the challenge's, as the rules demand."""
    official = entry.official_validation
    if official is None:
        official = entry.val_text_id is None
    validation = OFFICIAL if official else entry.val_text_id or f"unknown: {entry.path}"
    return Group(entry.track, validation, entry.lossless is False)


def group_order(group: Group) -> tuple[bool, bool, int, str, str]:
    place = {RECORD_TRACK: 0, NON_RECORD_TRACK: 1, None: 3}.get(group.track, 2)
    return group.lossy, group.validation != OFFICIAL, place, group.track or "", group.validation


def is_ranked(entry: Entry) -> bool:
    return entry.val_bpb is not None and not entry.over_cap


def rank_of(entry: Entry, peers: list[Entry]) -> int | None:
    """`peers` is sorted by score. Equal scores share a rank."""
    if not is_ranked(entry):
        return None
    return 1 + [peer.val_bpb for peer in peers if is_ranked(peer)].index(entry.val_bpb)


def is_challenger(entry: Entry, named: set[Path]) -> bool:
    """Runs, sweeps, what `pack` wrote outside the records, and any submission named by itself."""
    if entry.kind == TABLE:
        return False
    file = real_path(entry.path)
    packed = entry.bese_version is not None and filed_track(file) is None
    return entry.kind != "submission" or packed or bool(named & {file, file.parent})


def find_record(path: Path, entries: list[Entry]) -> Entry:
    found = collect_entries([path])
    if len(found) != 1:
        raise BeseError(f"--against {path} holds {len(found)} entries. Name one of them.")
    if found[0].val_bpb is None:
        raise BeseError(f"--against {path} has no clear score. Name an entry with a val_bpb.")
    file = real_path(found[0].path)
    for entry in entries:
        if real_path(entry.path) == file and entry.code_sha256 == found[0].code_sha256:
            return entry
    raise BeseError(f"--against {path} is part of another entry. Name that sweep or submission.")


def challenge(entry: Entry, peers: list[Entry], chosen: Entry | None) -> Comparison:
    """Against the chosen record, or the group's best other submission, or its best other entry."""
    if chosen and chosen not in peers:
        reason = "the record is in another group, and groups are never compared"
        return Comparison(False, reason, str(chosen.path), chosen.name)
    if chosen:
        return compare(entry, chosen)
    if record := best_rival(entry, peers):
        return compare(entry, record)
    return Comparison(False, "its group has no other ranked entry")


def best_rival(entry: Entry, peers: list[Entry]) -> Entry | None:
    rivals = [p for p in peers if p is not entry and is_ranked(p) and not share_a_run(p, entry)]
    published = [rival for rival in rivals if rival.kind in ("submission", TABLE)]
    return next(iter(published or rivals), None)


def doubt_on_win(entry: Entry, peers: list[Entry], chosen: Entry | None) -> str | None:
    if entry.no_model:
        return "the score cannot be checked without each run's own model file"
    return None if chosen else missing_record(entry, peers)


def missing_record(entry: Entry, peers: list[Entry]) -> str | None:
    """An old checkout lacks the last records, in its README too."""
    record = best_rival(entry, peers)
    if group_of(entry) != Group(RECORD_TRACK, OFFICIAL, lossy=False) or record is None:
        return None
    if (record.val_bpb or 0) <= FINAL_RECORD_BPB + ROUNDING:
        return None
    return f"the challenge's final record, {FINAL_RECORD_BPB}, is not among the entries given"
