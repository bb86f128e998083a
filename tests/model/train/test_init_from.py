import shutil
import signal
from unittest.mock import patch

import pytest

from model.train.checkpoint import decode_checkpoint
from tests.commands import bese_lm
from tests.model.support import (
    before_step,
    metrics_of,
    model_of,
    packed_and_checked,
    result_of,
    sets,
)

pytestmark = pytest.mark.slow
STILL = sets(*(f"train.{kind}_lr=0" for kind in ("matrix", "table", "scalar")))


@pytest.mark.parametrize(
    ("source", "score"), [("weights.bin", "pre_quant_val_bpb"), ("model.bin", "roundtrip_val_bpb")]
)
def test_a_run_starts_from_the_weights_of_another(run, tiny, tmp_path, source, score):
    bese_lm("train", *tiny, *STILL, "--init-from", run / source, "--out", tmp_path).ok()
    assert result_of(tmp_path)["pre_quant_val_bpb"] == pytest.approx(result_of(run)[score])


def test_each_seed_takes_its_own_run_of_a_sweep(sweep, tiny, tmp_path):
    flags = [*tiny, *STILL, "--init-from", sweep, "--out", tmp_path]
    bese_lm("train", *flags, "--seed=9").refused("finished seed 9")
    bese_lm("train", *flags, "--seed=2").ok()
    scores = [result_of(each)["pre_quant_val_bpb"] for each in (tmp_path, sweep / "seed2")]
    assert scores[0] == pytest.approx(scores[1])


def test_everything_that_reports_the_run_says_so(run, tiny, tmp_path):
    source, out = shutil.copytree(run, tmp_path / "hardware:odd"), tmp_path / "warm"
    bese_lm("train", *tiny, "--init-from", source, "--out", out).ok()
    assert metrics_of(out, "train_loss")[0] < metrics_of(run, "train_loss")[0] - 0.5
    assert "training time is not the whole" in (out / "train.log").read_text()
    findings = packed_and_checked(out)
    assert [rule for rule, found in findings.items() if str(found).startswith("FAIL")] == ["time"]
    assert "training time is not the whole" in findings["time"]
    assert "not the whole" in (tmp_path / "warm-entry/README.md").read_text()
    for path in (out, tmp_path / "warm-entry"):
        assert "another run's weights" in str(bese_lm("leaderboard", path, "--json").json())


def test_a_resumed_run_needs_its_start_no_more(run, tiny, tmp_path, monkeypatch):
    source = shutil.copytree(run, tmp_path / "source")
    flags = [*tiny, "--init-from", source]
    bese_lm("train", *flags, "--out", tmp_path / "whole").ok()
    before_step(monkeypatch, lambda step: step == 5 and signal.raise_signal(signal.SIGTERM))
    assert bese_lm("train", *flags, "--out", tmp_path / "parts").status == 128 + signal.SIGTERM
    shutil.rmtree(source)
    bese_lm("train", *tiny, "--out", tmp_path / "parts", "--resume").refused("train.init_from")
    bese_lm("train", *flags, "--out", tmp_path / "parts", "--resume").ok()
    assert model_of(tmp_path / "parts") == model_of(tmp_path / "whole")


@pytest.mark.parametrize("command", ["train", "sweep", "rehearse"])
def test_another_shape_or_tokenizer_is_refused(run, tiny, corpus, tmp_path, command):
    flags = [command, *tiny, "--out", tmp_path / "new", "--init-from"]
    bese_lm(*flags, run, *sets("model.width=64")).refused("another shape", "(288, 32)")
    bese_lm(*flags, run, *sets("model.head_gate=true")).refused("another shape", "head_gate")
    bese_lm(*flags, run, "--data", corpus / "lossy").refused("another tokenizer")
    bese_lm(*flags, tmp_path / "absent").refused("absent", "no finished run")
    bese_lm(*flags, run / "train.log").refused("not a bese model file")
    assert not list(tmp_path.iterdir())


def test_the_start_is_read_once(run, tiny, tmp_path):
    with patch("model.train.kept.decode_checkpoint", wraps=decode_checkpoint) as decode:
        bese_lm("train", *tiny, "--init-from", run, "--out", tmp_path).ok()
    assert decode.call_count == 1
