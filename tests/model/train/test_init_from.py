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
    with patch("model.train.init_from.decode_checkpoint", wraps=decode_checkpoint) as decode:
        bese_lm("train", *tiny, "--init-from", run, "--out", tmp_path).ok()
    assert decode.call_count == 1


@pytest.mark.parametrize("named", ["run", "model file", "config"])
def test_its_first_steps_are_of_the_model_as_it_scores(run, tiny, tmp_path, named):
    source = shutil.copy(run / "model.bin", tmp_path / "m.bin") if named == "model file" else run
    flags = [*(tiny if named == "config" else tiny[2:]), *STILL, "--init-from", source]
    flags += sets("train.iterations=2", "train.val_every=1", "train.compile=false")
    output = bese_lm("train", *flags, "--out", tmp_path / "new").ok().out
    own = result_of(run)["roundtrip_val_bpb" if named == "model file" else "pre_quant_val_bpb"]
    assert metrics_of(tmp_path / "new", "val_bpb")[0] == pytest.approx(own)
    assert f"start_bpb:{own:.4f}" in output and "recurrence:on from_step:1\n" in output


def test_a_model_file_brings_its_tokenizer(corpus, tmp_path):
    flags = [*STILL, *sets("train.iterations=1", "train.compile=false", "eval.stride=16")]
    first = ["--config", corpus / "tiny.toml", "--data", corpus / "lossy"]
    bese_lm("train", *first, *flags, "--out", tmp_path / "first").ok()
    source = shutil.copy(tmp_path / "first/model.bin", tmp_path / "m.bin")
    bese_lm("train", *flags, "--init-from", source, "--out", tmp_path / "new").ok()
    assert not result_of(tmp_path / "new")["lossless"]


@pytest.mark.parametrize("change", ["rope_dims = 8", "rope_base = 50.0"])
def test_a_changed_setting_is_refused_unless_it_is_asked_for(run, tiny, tmp_path, change):
    key = f"model.{change.split()[0]}"
    edited = (
        tiny[1].read_text().replace("rope_dims = 4", change + "\nrope_dims = 4" * ("base" in key))
    )
    (tmp_path / "edited.toml").write_text(edited)
    flags = [*tiny, "--init-from", run, "--out", tmp_path / "new"]
    bese_lm("train", *flags, "--config", tmp_path / "edited.toml").refused(key, "--set")
    output = bese_lm("train", *flags, *sets(f"model.{change}")).ok().out
    assert f"does not start as that model scores: its {key} is" in output


def test_a_sweep_takes_its_config_from_the_sweep_that_it_starts_from(sweep, tmp_path):
    bese_lm("sweep", "--seeds=2", *STILL, "--init-from", sweep, "--out", tmp_path).ok()
    scores = [result_of(each / "seed2")["pre_quant_val_bpb"] for each in (tmp_path, sweep)]
    assert scores[0] == pytest.approx(scores[1])
