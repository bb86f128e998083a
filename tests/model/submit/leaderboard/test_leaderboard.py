import hashlib
import json
import shutil
import subprocess
import sys

import pytest

from tests.model.submit.leaderboard.entry_files import (
    by_name,
    command,
    listing,
    output,
    write_json,
    write_record,
    write_run,
    write_sweep,
)

SCORES = [1.050, 1.051, 1.052]


def test_the_challenges_records(shared, tmp_path):
    published = shutil.copy(shared / "published/submission.json", tmp_path)
    rows = listing(shared / "challenge", published)
    files = {str(path): path for path in (shared / "challenge/records").rglob("submission.json")}
    assert len(files) == 40
    assert sorted(row["path"] for row in rows) == sorted([*files, str(published)])
    for row in rows[:-1]:
        stated = json.loads(files[row["path"]].read_text())
        assert row["val_bpb"] == stated.get("val_bpb", stated.get("mean_val_bpb"))
        assert row["bytes_total"] == stated.get("bytes_total", row["bytes_total"])
        assert f"track_{row['track']}" == files[row["path"]].parents[1].name
    for flag, mark in {"over_cap": "DGAtt", "no_score": "Int5MLP", "no_size": "LLaDA"}.items():
        assert [mark in row["path"] for row in rows if flag in row["flags"]] == [True]
    assert [row["path"] for row in rows if "lossy" in row["flags"]] == [str(published)]
    assert (rows[-1]["val_bpb"], rows[-1]["bytes_total"]) == (1.1531, 12_723_902)
    assert (rows[0]["rank"], round(rows[0]["val_bpb"], 4)) == (1, 1.0611)
    for form in ("terminal", "markdown", "csv"):
        shown = output(shared / "challenge", published, "--format", form)
        assert all(row["name"] in shown for row in rows)


def test_ranks_share_ties_and_skip_what_cannot_count(tmp_path):
    write_record(tmp_path, "over", val_bpb=1.0, bytes_total=16_000_001)
    write_record(tmp_path, "seed-over", val_bpb=1.05, seed_results={"1": {"bytes_total": 10**8}})
    write_record(tmp_path, "tie-a", val_bpb=1.1, bytes_total=16_000_000)
    write_record(tmp_path, "tie-b", val_bpb=1.1)
    write_record(tmp_path, "last", val_bpb=1.2, bytes_total=None)
    write_record(tmp_path, "unclear", val_loss=0.9)
    write_record(tmp_path, "broken").write_text("{")
    assert [(row["name"], row["rank"], row["flags"]) for row in listing(tmp_path)] == [
        ("over", None, ["over_cap"]),
        ("seed-over", None, ["over_cap"]),
        ("tie-a", 1, []),
        ("tie-b", 1, []),
        ("last", 3, ["no_size"]),
        ("broken", None, ["no_score", "no_size"]),
        ("unclear", None, ["no_score"]),
    ]
    shown = output(tmp_path)
    assert "over the cap by 1 byte" in shown
    assert "not valid JSON" in shown
    assert shown.count("the cap is not checked") == 1


def test_a_submission_that_its_own_figures_contradict_is_ranked_apart(tmp_path):
    write_record(tmp_path, "sound", val_bpb=1.2, hardware="8xH100 SXM")
    write_record(tmp_path, "short", val_bpb=0.5, official_validation=True, val_bytes=9000)
    write_record(tmp_path, "nvl", val_bpb=1.1, hardware="8x H100 NVL")
    rows = by_name(tmp_path)
    assert (rows["sound"]["rank"], rows["sound"]["validation"]) == (1, "official")
    assert rows["short"]["validation"] != "official" and "9,000 bytes" in rows["short"]["notes"][0]
    assert rows["nvl"]["track"] == "non_record_16mb" and "SXM" in rows["nvl"]["notes"][0]


def test_a_submission_file_may_have_a_suffix(tmp_path):
    alone = write_record(tmp_path, "alone", val_bpb=1.1)
    alone.rename(alone.with_name("submission_binary.json"))
    write_json(alone.with_name("result.json"), {"val_bpb": 0.5})
    usual = write_record(tmp_path, "usual", val_bpb=1.2)
    write_json(usual.with_name("submission_draft.json"), {"val_bpb": 1.0})
    assert [(row["name"], row["rank"]) for row in listing(tmp_path)] == [("alone", 1), ("usual", 2)]


def test_a_run_without_its_model_file_has_no_rank(tmp_path):
    sweep = write_sweep(tmp_path, SCORES, model_sha256=hashlib.sha256(b"weights").hexdigest())
    assert listing(sweep)[0]["notes"] == listing(sweep)[0]["flags"] == []
    (sweep / "seed2/model.bin").unlink()
    (sweep / "seed3/model.bin").write_bytes(b"others")
    notes = ["seed2/model.bin is missing", "seed3/model.bin is not the file that the run wrote"]
    assert (listing(sweep)[0]["notes"], listing(sweep)[0]["flags"]) == (notes, ["no_model"])
    assert notes[0] in output(sweep / "seed2")
    write_run(tmp_path / "worse/run", 1, 1.2)
    rows = by_name(tmp_path)
    assert (rows[sweep.name]["rank"], rows["run"]["rank"]) == (None, 1)
    assert rows["run"]["comparison"]["record_name"] is None


def test_a_win_without_a_model_file_is_no_record(tmp_path):
    record = write_record(tmp_path, "final", val_bpb=1.0565)
    sweep = write_sweep(tmp_path / "sweep", [1.0400, 1.0401, 1.0402])
    assert "does not show a new record" not in output(tmp_path, "--format", "markdown")
    (sweep / "seed3/model.bin").unlink()
    for paths in ([tmp_path], [sweep, "--against", record]):
        assert "does not show a new record" in output(*paths, "--format", "markdown")
        assert by_name(*paths)["sweep"]["comparison"]["beats"] is False


def test_runs_are_not_ranked_against_their_own_packed_folder(sweep, packed):
    for runs in (sweep, sweep / "seed2"):
        own, pack = sorted(listing(runs, packed), key=lambda row: row["kind"] == "submission")
        assert (own["rank"], own["flags"], pack["rank"]) == (None, ["packed"], 1)
        assert own["comparison"]["record_name"] is pack["comparison"]["record_name"] is None
    (own,) = (row for row in listing(sweep, "--against", packed) if row["comparison"])
    assert own["comparison"]["gain_bpb"] is None


@pytest.fixture
def old_checkout(tmp_path):
    for number in range(9):
        write_record(tmp_path / "challenge", f"r{number}", val_bpb=1.0611 + number / 100)
    return tmp_path / "challenge"


def standing(*paths):
    """The rank and the name in each row of the first Markdown table, and the line under it."""
    _, table, sentence, *_ = output(*paths, "--format", "markdown").split("\n\n")
    rows = [line.split("|") for line in table.splitlines()[2:]]
    return [(row[1].strip(), row[5].strip()) for row in rows], sentence


FINAL = "–", "the challenge's final record, pull request 2135"


def test_an_old_checkout_is_headed_by_the_final_record(old_checkout):
    for form in ("terminal", "markdown"):
        shown = output(old_checkout, "--format", form)
        assert shown.index("1.05650") < shown.index(FINAL[1]) < shown.index("1.06110")
    assert "final record, 1.0565" in listing(old_checkout)[0]["notes"][0]
    write_record(old_checkout, "last", val_bpb=1.05651)
    assert "final record" not in output(old_checkout) + output(old_checkout, "--json")


def test_an_entry_is_shown_among_its_neighbours(old_checkout, tmp_path):
    sweep = write_sweep(tmp_path / "mine", [1.104, 1.105, 1.106])
    rows, sentence = standing(old_checkout, sweep)
    assert rows == [FINAL, ("4", "r3"), ("5", "r4"), ("6", "mine"), ("7", "r5"), ("8", "r6")]
    assert sentence == '"mine" is 0.04850 bpb above the record, 1.05650.'
    assert output(old_checkout, sweep).rstrip().endswith(sentence)
    assert by_name(old_checkout, sweep)["mine"]["above_record_bpb"] == pytest.approx(0.0485)
    write_record(old_checkout, "last", val_bpb=1.055)
    rows, sentence = standing(old_checkout, sweep)
    assert rows[0] == ("1", "last") and "0.05000 bpb above the record, 1.05500" in sentence


def test_an_entry_of_another_group_gets_no_rank_among_the_records(old_checkout, tmp_path):
    slow = write_sweep(tmp_path / "slow", [1.2, 1.3], hardware="1x NVIDIA H100")
    rows, sentence = standing(old_checkout, slow)
    assert rows == [FINAL, ("8", "r7"), ("9", "r8"), ("–", "slow")] and "0.19350" in sentence
    own = write_sweep(tmp_path / "own", [0.9, 1.0], official_validation=False)
    assert "other text" in standing(old_checkout, own)[1]
    lossy = write_sweep(tmp_path / "lossy", [0.9, 1.0], lossless=False)
    assert "the record," not in output(old_checkout, lossy)
    assert by_name(old_checkout, lossy)["lossy"]["above_record_bpb"] is None


def test_tracks_texts_and_lossy_scores_are_ranked_apart(tmp_path):
    write_record(tmp_path, "record", val_bpb=1.2)
    write_record(tmp_path, "slow", "track_non_record_16mb", val_bpb=1.1, track="10min_16mb")
    write_json(tmp_path / "loose/submission.json", {"val_bpb": 1.0})
    write_sweep(tmp_path / "lossy", SCORES, lossless=False)
    write_sweep(tmp_path / "text-b", SCORES, official_validation=False, val_text_id="b")
    write_sweep(tmp_path / "text-c", SCORES, official_validation=False, val_text_id="c")
    write_run(tmp_path / "unknown-a", 1, 0.9, official_validation=None, val_text_id=None)
    write_record(tmp_path, "unknown-b", val_bpb=0.8, val_bytes=500, track="non-record")
    rows = listing(tmp_path)
    assert len({row["group"] for row in rows}) == len(rows) == 8
    assert [row["name"] for row in rows[:3]] == ["record", "slow", "loose"]
    assert all(row["rank"] == 1 for row in rows)
    assert {row["comparison"]["record_path"] for row in rows if row["comparison"]} == {None}


@pytest.mark.parametrize(
    "fault",
    [
        {"hardware": "4x NVIDIA H100 80GB HBM3"},
        {"hardware": "8x NVIDIA H200"},
        {"hardware": "8x NVIDIA H100 PCIe"},
        {"val_bytes": 570_000},
        {"lossless": False},
        {"train_seconds": 600.1},
        {"eval_seconds": None},
        {"bytes_total": 16_000_001},
    ],
)
def test_one_unfit_run_takes_its_sweep_off_the_record_track(tmp_path, fault):
    assert listing(write_sweep(tmp_path, SCORES))[0]["track"] == "10min_16mb"
    write_run(tmp_path / "seed2", 2, 1.051, **fault)
    assert [row["track"] for row in listing(tmp_path)] == ["non_record_16mb"]


def test_a_sweep_is_one_entry_however_it_is_named(tmp_path, monkeypatch):
    sweep = write_sweep(tmp_path / "sweep", SCORES)
    summary = write_json(sweep / "sweep.json", {"val_bpb": 0.1})
    (sweep / "loop").symlink_to(sweep)
    (row,) = listing(sweep)
    assert (row["path"], row["name"], row["kind"]) == (str(sweep), "sweep", "sweep")
    assert (row["val_bpb"], row["val_bpb_std"]) == pytest.approx((1.051, 0.001))
    assert (row["seed_count"], row["bytes_total"]) == (3, 15_000_003)
    for paths in ([tmp_path], [summary], [sweep, sweep / "seed1"], sorted(sweep.glob("seed*"))):
        assert listing(*paths) == [row]
    monkeypatch.chdir(sweep / "seed1")
    assert [(row["name"], row["seed_count"]) for row in listing(".", "../seed2")] == [("sweep", 2)]


def test_only_different_seeds_of_one_recipe_are_joined(tmp_path):
    sweep = write_sweep(tmp_path / "sweep", SCORES)
    write_run(sweep / "seed1-again", 1, 0.9)
    write_run(sweep / "seed4", 4, 0.9, code_sha256="code-b")
    write_run(sweep / "seed5", 5, 0.9, data_fingerprint="data-b")
    write_run(sweep / "seed6", 6, float("nan"))
    write_run(sweep / "seed7", 7, 0.9, version=99)
    (sweep / "seed8").mkdir()
    rows = by_name(sweep)
    joined = rows.pop("sweep (seed1, ...)")
    assert joined["seed_scores"] == {"1": 1.050, "2": 1.051, "3": 1.052}
    assert joined["notes"] == ["left out, with no score: seed6, seed7, seed8"]
    assert sorted(rows) == ["seed1-again", "seed4", "seed5", "seed6", "seed7"]
    assert rows["seed1-again"]["notes"] == ["it repeats seed 1"]
    assert "Upgrade" in rows["seed7"]["notes"][0]


def test_a_submissions_own_runs_are_not_listed_again(tmp_path):
    scores = dict(zip("123", SCORES, strict=True))
    packed = {"name": "packed", "seed_results": scores, "bese_version": "1"}
    write_json(tmp_path / "submission.json", packed | {"code_sha256": "code-a"})
    write_sweep(tmp_path / "logs/same", SCORES)
    write_sweep(tmp_path / "logs/newer", SCORES, code_sha256="code-b")
    write_json(write_record(tmp_path, "entry-a").with_name("result.json"), {"val_bpb": 0.5})
    write_run(tmp_path / ".cache/run", 1, 0.5)
    assert sorted(by_name(tmp_path)) == ["entry-a", "newer", "packed"]


def test_mistakes_get_one_message(tmp_path):
    (empty := tmp_path / "empty").mkdir()
    unclear = write_record(tmp_path, "entry-a")
    sweep = write_sweep(tmp_path / "sweep", SCORES)
    mistakes = {
        "absent: no such file": [tmp_path / "absent"],
        "empty holds no submission.json": [tmp_path, empty],
        "two formats": [tmp_path, "--json", "--format", "csv"],
        "holds 2 entries": [sweep, "--against", tmp_path],
        "no clear score": [sweep, "--against", unclear],
        "part of another entry": [sweep, "--against", sweep / "seed1"],
    }
    for cause, arguments in mistakes.items():
        status, out, err = command(*arguments)
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert cause in err


@pytest.mark.slow
def test_the_real_command_needs_neither_torch_nor_unicode(tmp_path):
    write_record(tmp_path, "entry-a", val_bpb=1.1, name="\u4e2d")
    write_sweep(tmp_path / "sweep", SCORES)
    program = (
        "import sys; sys.modules['torch'] = None; sys.stdout.reconfigure(encoding='ascii');"
        "from model.cli import main; main()"
    )
    arguments = [sys.executable, "-c", program, "leaderboard", tmp_path]
    shown = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert '"sweep" beats "\\u4e2d"' in shown
