"""Where a user's entry stands: its neighbours, and its distance from the challenge's record."""

from collections.abc import Iterator

from model.submit.leaderboard.entries import share_a_run
from model.submit.leaderboard.ranking import (
    FINAL_RECORD,
    OFFICIAL,
    RECORD_GROUP,
    Group,
    Leaderboard,
    Row,
)

NEIGHBOURS = 2  # on each side


def by_score(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row.entry.val_bpb or float("inf"))


def with_final_record(group: Group, rows: list[Row]) -> list[Row]:
    """As a row with no rank, in the record track's table of an old checkout."""
    missed = group == RECORD_GROUP and any(x.caveat or x.record is FINAL_RECORD for x in rows)
    return by_score([Row(FINAL_RECORD, None), *rows]) if missed else rows


def standings(board: Leaderboard) -> Iterator[tuple[str, list[Row]]]:
    """For each challenger, a sentence, and its row among those of the record track."""
    ranked = [row for row in board.get(RECORD_GROUP, []) if row.rank]
    for group, rows in board.items():
        packs = [row.entry for row in rows if row.record and row.entry.kind == "submission"]
        for row in rows:
            twice = row.entry.packed and any(share_a_run(row.entry, pack) for pack in packs)
            if row.record and not twice:
                yield distance(group, row), neighbourhood(group, row, ranked)


def neighbourhood(group: Group, row: Row, ranked: list[Row]) -> list[Row]:
    """The record stays in view, however far above it is."""
    own = row if group == RECORD_GROUP else Row(row.entry, None, row.comparison)
    final = [Row(FINAL_RECORD, None)] * (row.record is FINAL_RECORD)
    rows = by_score([*final, *(each for each in ranked if each is not row), own])
    place = rows.index(own)
    return [x for n, x in enumerate(rows) if abs(n - place) <= NEIGHBOURS or x.entry is row.record]


def distance(group: Group, row: Row) -> str:
    assert row.record and row.above_record is not None
    side = "above" if row.above_record >= 0 else "below"
    text = (
        f'"{row.entry.name}" is {abs(row.above_record):.5f} bpb {side} the record, '
        f"{row.record.val_bpb:.5f}."
    )
    if group.validation != OFFICIAL:
        return f"{text} It was scored on other text, so that is no measure of the two models."
    return text + " It is not on the record track, so it has no rank there." * (
        group != RECORD_GROUP
    )
