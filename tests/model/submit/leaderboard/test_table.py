import pytest

from tests.model.submit.leaderboard.entry_files import (
    by_name,
    command,
    listing,
    output,
    write_record,
    write_sweep,
)

HEADER = "| Run | Score | Author | Date | Info |\n|---|--:|---|---|---|\n"
README = f"""# A challenge

## Leaderboard

{HEADER}| **Top** \\| `one` | **1.0565** | author-a | 2026-05-01 | [pr](https://example.org/9) |
| By request | 1.0611 | Author-B | 2026-04-27 | [info](https://example.org/pull/8) |
| By link | 1.0700 | author-c | 2026-04-20 | [a](records/track_10min_16mb/with%20link/README.md) |

#### Unlimited Compute Leaderboard & Non-record Submissions

{HEADER}| Long | 1.0100 | author-d | 2026-03-24 | |

## Trials

{HEADER}| Trial | 0.5 | author-e | | |
"""
LISTED = [
    ("Top | one", 1.0565, "table", "10min_16mb"),
    ("requested", 1.06108, "submission", "10min_16mb"),
    ("with link", 1.07, "submission", "10min_16mb"),
    ("Long", 1.01, "table", "non_record_16mb"),
]


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "challenge"
    write_record(root, "requested", val_bpb=1.06108, author="B", github_id="author-b")
    write_record(root, "with link", val_bpb=1.07)
    (root / "README.md").write_text(README)
    return root


def summary(*paths):
    return [(row["name"], row["val_bpb"], row["kind"], row["track"]) for row in listing(*paths)]


def test_each_record_is_listed_once_however_the_checkout_is_named(checkout):
    assert summary(checkout) == summary(checkout / "records") == LISTED
    assert summary(checkout, checkout / "README.md", checkout / "records") == LISTED
    assert summary(checkout / "records/track_10min_16mb") == LISTED[:3]
    assert summary(checkout / "records/track_10min_16mb/requested") == LISTED[1:2]
    assert [kind for _, _, kind, _ in summary(checkout / "README.md")] == ["table"] * 4
    assert not any(row["comparison"] for row in listing(checkout))


def test_a_win_over_the_best_folder_is_no_win_over_the_table(checkout, tmp_path):
    sweep = write_sweep(tmp_path / "sweep", [1.0560, 1.0561, 1.0562])
    result = by_name(checkout, sweep)["sweep"]["comparison"]
    assert (result["beats"], result["record_name"]) == (False, "Top | one")
    better = write_sweep(tmp_path / "better", [1.0400, 1.0401, 1.0402])
    row = by_name(checkout, better)["better"]
    assert row["comparison"]["beats"] and not row["notes"]


def test_a_win_in_an_old_checkout_names_the_final_record(checkout, tmp_path):
    (checkout / "README.md").unlink()
    sweep = write_sweep(tmp_path / "sweep", [1.0560, 1.0561, 1.0562])
    assert "does not show a new record" in output(checkout, sweep, "--format", "markdown")
    assert "1.0565" in by_name(checkout, sweep)["sweep"]["notes"][0]
    chosen = checkout / "records/track_10min_16mb/requested"
    assert "final record" not in output(sweep, "--against", chosen)


@pytest.mark.parametrize(
    ("fields", "score", "notes", "row_stays"),
    [
        ({}, 1.07, ["the score is from the table in README.md"], False),
        ({"val_bpb": 1.069}, 1.069, ["the table in README.md gives 1.07"], False),
        ({"val_bpb": 1.08}, 1.08, ["the table in README.md gives 1.07"], True),
        ({"val_bpb": 1.07, "bytes_total": 16_000_001}, 1.07, [], True),
    ],
)
def test_a_folder_that_differs_from_its_row(checkout, fields, score, notes, row_stays):
    write_record(checkout, "with link", **fields)
    rows = by_name(checkout)
    assert (rows["with link"]["val_bpb"], rows["with link"]["notes"]) == (score, notes)
    assert ("By link" in rows) == row_stays


def test_a_subheading_or_an_odd_link_drops_no_row(checkout):
    text = README.replace("## Leaderboard\n", "## Leaderboard\n\n### April\n")
    (checkout / "README.md").write_text(text.replace("https://example.org/9", "http://[::zz]/a"))
    assert summary(checkout) == LISTED


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_readme_as_editors_save_it(checkout, encoding):
    (checkout / "README.md").write_text(README, encoding, newline="\r\n")
    assert summary(checkout) == LISTED


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"**1.0565**", b"1,0565", 'gives "1,0565"'),
        (b"| By request", b"\n| By request", "line 9 is a row outside any table"),
        (b"author-a", b"author-\xe9", "Save it as UTF-8"),
        (b"| Run | Score |", b"| Run | Points |", "has no columns Run and Score"),
    ],
)
def test_what_cannot_be_read_is_a_row_that_names_the_cause(checkout, old, new, cause):
    (checkout / "README.md").write_bytes(README.encode().replace(old, new, 1))
    (broken,) = (row for row in listing(checkout) if "no_score" in row["flags"])
    assert cause in broken["notes"][0]


def test_a_readme_without_a_table_is_an_error_only_if_it_is_named(checkout):
    (checkout / "README.md").write_text("# A fork\n")
    assert summary(checkout) == LISTED[1:3]
    command(checkout / "README.md").refused("README.md has no table")
