import math

import pytest
from scipy import stats

from tests.model.submit.leaderboard.entry_files import (
    by_name,
    output,
    write_json,
    write_record,
    write_sweep,
)

RECORD = {"1": 1.0995, "2": 1.1000, "3": 1.1005}


def contest(root, scores, sweep=None, **record):
    """The record's tokens make 0.005 nats equal to 0.0025 bpb."""
    write_record(root, "record", **{"val_bpb": 1.1, "val_loss": 2.2} | record)
    write_sweep(root / "sweep", scores, **sweep or {})
    return next(row for row in by_name(root).values() if row["kind"] != "submission")["comparison"]


def test_welch_on_bits_per_byte_with_the_margin_in_the_records_tokens(tmp_path):
    scores = [1.090, 1.091, 1.092]
    result = contest(tmp_path, scores, seed_results=RECORD)
    shifted = [score - 0.0025 for score in RECORD.values()]
    expected = stats.ttest_ind(scores, shifted, equal_var=False, alternative="less")
    assert (result["beats"], result["test"], result["tokens_of"]) == (True, "welch", "record")
    assert result["p_value"] == pytest.approx(expected.pvalue)
    assert (result["margin_bpb"], result["gain_nats"]) == pytest.approx((0.0025, 0.018))
    for form in ("terminal", "markdown"):
        shown = output(tmp_path, "--format", form)
        for words in ('"sweep" beats "record"', "Welch", "nats a token", "one-sided", "assumes"):
            assert words in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scores", "sweep", "reason"),
    [
        ([0.5], {}, "one seed"),
        ([0.5, 0.5, 0.5], {}, "same score"),
        ([1.0979, 1.0980, 1.0981], {}, "does not exceed the margin"),
        ([1.080, 1.090, 1.099], {}, "p is not below 0.01"),
        ([1.200, 1.201, 1.202], {"val_loss": 0.7}, "does not exceed the margin"),
    ],
)
def test_what_does_not_pass(tmp_path, scores, sweep, reason):
    result = contest(tmp_path, scores, sweep)
    assert result["beats"] is False
    assert reason in result["reason"]
    assert '" beats "' not in output(tmp_path)


def test_the_challengers_tokenizer_does_not_move_the_margin(tmp_path):
    results = [contest(tmp_path, [1.09, 1.091], {"val_loss": loss}) for loss in (0.8, 3.5)]
    assert results[0] == results[1]


@pytest.mark.parametrize("loss", [None, 100.0])
def test_without_a_usable_loss_the_margin_is_in_official_tokens(tmp_path, loss):
    result = contest(tmp_path, [1.09, 1.091], val_loss=loss)
    assert result["tokens_of"] == "official"
    assert result["margin_bpb"] == pytest.approx(0.005 / math.log(2) * 62_021_846 / 151_080_891)


def test_a_stated_spread_stands_in_for_the_records_seeds(tmp_path):
    stated = contest(tmp_path, [1.09, 1.091], val_bpb_std=0.0005, n_seeds=3)
    assert stated == pytest.approx(contest(tmp_path, [1.09, 1.091], seed_results=RECORD))


def test_a_record_that_its_seeds_contradict_is_held_to_its_score(tmp_path):
    result = contest(tmp_path, [1.09, 1.091], seed_results={"1": 1.1, "2": 1.3})
    assert (result["test"], result["gain_bpb"]) == ("one_sample", pytest.approx(0.0095))
    assert "counts as exact" in output(tmp_path)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "p is below 0.01"),
        ({"bytes_total": 16_000_001}, "it is over the size cap"),
        ({"seeds": [1, 2, 3, 4]}, "it does not give every seed's score"),
    ],
)
def test_a_submission_named_by_itself_is_tested(tmp_path, fields, reason):
    write_record(tmp_path, "record", val_bpb=1.2)
    path = write_record(tmp_path, "new", val_bpb=1.1, seed_results=RECORD, **fields)
    assert by_name(tmp_path)["new"]["comparison"] is None
    result = by_name(tmp_path, path.parent)["new"]["comparison"]
    assert (result["beats"], result["reason"]) == (not fields, reason)


def test_the_record_is_the_best_valid_submission_of_other_runs(tmp_path):
    write_record(tmp_path, "over", val_bpb=0.5, bytes_total=10**8)
    write_record(tmp_path, "best", val_bpb=1.2)
    older = write_record(tmp_path, "older", val_bpb=1.3)
    slow = write_record(tmp_path, "slow", "track_non_record_16mb", val_bpb=1.4)
    write_sweep(tmp_path / "sweep", RECORD.values())
    write_sweep(tmp_path / "second", [1.15, 1.16], code_sha256="code-b")
    packed = {"seed_results": RECORD, "track": "10min_16mb", "code_sha256": "code-a"}
    write_json(tmp_path / "packed/submission.json", packed | {"bese_version": "1"})
    rows = by_name(tmp_path)
    assert [rows[name]["comparison"]["record_name"] for name in ("sweep", "packed")] == ["best"] * 2
    chosen = by_name(tmp_path / "sweep", "--against", older)["sweep"]["comparison"]
    assert (chosen["beats"], chosen["record_name"]) == (True, "older")
    apart = by_name(tmp_path, "--against", slow)["sweep"]["comparison"]
    assert (apart["beats"], apart["gain_bpb"], apart["p_value"]) == (False, None, None)
    assert "another group" in apart["reason"]
