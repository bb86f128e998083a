import json
import shutil
import sys
import types
from statistics import mean, stdev

import pytest
from torch.utils.flop_counter import FlopCounterMode

from model.nn.gpt import GPT, token_flops
from model.nn.kernels import Kernels
from model.submit.runs.plot import bytes_by_part
from model.train.folder import RunFolder
from tests.lm.support import (
    ROOT,
    bese_lm,
    finish,
    metrics_of,
    random_tokens,
    result_of,
    sets,
    start,
    tiny_config,
)
from tests.lm.test_network import obvious_attention


def test_a_sweep_trains_what_is_missing_and_reports_all_seeds(sweep, tiny, tmp_path):
    out = shutil.copytree(sweep, tmp_path / "sweep")
    shutil.rmtree(out / "seed2")
    written = (out / "seed1" / "train.log").stat().st_mtime_ns
    output = bese_lm("sweep", "--seeds", "1,2,3", "--out", out, *tiny).ok().out
    assert "seed 1: finished, skipped" in output and "seed 2: training" in output
    assert (out / "seed1" / "train.log").stat().st_mtime_ns == written
    assert (out / "seed2/model.bin").read_bytes() == (sweep / "seed2/model.bin").read_bytes()

    scores = [result_of(out / f"seed{seed}")["val_bpb"] for seed in (1, 2, 3)]
    reach = 4.302653 * stdev(scores) / 3**0.5
    expected = [mean(scores), stdev(scores), mean(scores) - reach, mean(scores) + reach]
    saved = json.loads((out / "sweep.json").read_text())
    assert [saved["val_bpb"], saved["val_bpb_std"], *saved["val_bpb_ci95"]] == pytest.approx(
        expected
    )
    assert output.endswith((out / "sweep.md").read_text())
    assert all(f"{figure:.5f}" in output for figure in scores + expected)
    (listed,) = bese_lm("leaderboard", out, "--json").json()
    assert listed["val_bpb"] == pytest.approx(mean(scores))


def test_a_sweep_refuses_other_runs_and_bad_seeds_before_it_trains(sweep, tiny):
    changed = sets("train.iterations=5")
    bese_lm("sweep", "--seeds", "9,1", "--out", sweep, *tiny, *changed).refused("train.iterations")
    for seeds in ("1,1", "a", "", "-3"):
        bese_lm("sweep", f"--seeds={seeds}", "--out", sweep, *tiny).refused("seed")
    assert not (sweep / "seed9").exists()


def test_plot_draws_every_run_and_keeps_names_as_text(sweep, tmp_path):
    odd = shutil.copytree(sweep / "seed1", tmp_path / "_a" / r"$\nonsense$")
    bese_lm("plot", sweep, odd, "--out", tmp_path / "runs.svg").ok()
    picture = (tmp_path / "runs.svg").read_text()
    for label in ("seed3", r"_a/$\nonsense$", "validation bits per byte", "training time", "MLP"):
        assert label in picture
    bese_lm("plot", sweep, "--out", tmp_path / "runs.doc").refused(".png")


def test_the_repositorys_submission_and_readme_report_its_logs():
    entry = json.loads((ROOT / "submission.json").read_text())
    results = [result_of(ROOT / "logs" / f"seed{seed}") for seed in entry["seeds"]]
    assert len(results) == 3
    assert entry["val_bpb"] == pytest.approx(mean(r["val_bpb"] for r in results), abs=1e-8)
    assert {entry["hardware"]} == {result["hardware"] for result in results}
    assert (ROOT / "logs" / "sweep.md").read_text() in (ROOT / "README.md").read_text()


def test_the_parts_add_up_to_the_submission(run):
    sizes = bytes_by_part(RunFolder(run))
    assert sum(sizes.values()) == result_of(run)["bytes_total"]
    assert sizes["MLP"] > sizes["attention"] > sizes["tokenizer"] > 0


def test_estimate_agrees_with_a_run(run, tiny):
    figures, result = bese_lm("estimate", *tiny, "--json").json(), result_of(run)
    assert figures["parameters"] == result["parameters"]
    assert figures["bytes_code"] == result["bytes_code"]
    stored = bytes_by_part(RunFolder(run))["MLP"] * 8 / (3 * 2 * 32 * 96)
    assert figures["bits_per_weight"] == pytest.approx(stored, abs=0.5)
    assert "26,522,716" in bese_lm("estimate").ok().out
    assert "will not fit" in bese_lm("estimate", *sets("model.width=2048")).ok().out


@pytest.mark.parametrize("recurrent", [False, True])
def test_estimated_flops_are_those_that_torch_counts(recurrent):
    config = tiny_config()
    model = GPT(config.model, Kernels(attention=obvious_attention))
    with FlopCounterMode(display=False) as counter:
        model(random_tokens(8, 16), recurrent).sum().backward()
    masked_half = 6 * 128 * (3 + recurrent) * 16 * 32  # which a causal kernel skips
    assert 128 * token_flops(config.model, recurrent) == counter.get_total_flops() - masked_half


def wandb_stand_in(monkeypatch, init):
    module = types.SimpleNamespace(init=init, Settings=dict)
    monkeypatch.setitem(sys.modules, "wandb", module)


def test_wandb_gets_every_row_and_one_group_for_all_seeds(tiny, tmp_path, monkeypatch):
    groups, rows = [], []

    def init(group, **_):
        groups.append(group)
        rows.clear()
        return types.SimpleNamespace(log=lambda row, step: rows.append(row), finish=list)

    wandb_stand_in(monkeypatch, init)
    for index, flags in enumerate([["--seed", 1], ["--seed", 2], sets("train.matrix_lr=0.01")]):
        bese_lm("train", *tiny, "--wandb", "--out", tmp_path / str(index), *flags).ok()
    assert groups[0] == groups[1] != groups[2]
    assert rows == RunFolder(tmp_path / "2").saved_metrics()


def test_a_wandb_failure_does_not_stop_training(tiny, run, tmp_path, monkeypatch):
    wandb_stand_in(monkeypatch, lambda **_: 1 / 0)
    assert "wandb failed" in bese_lm("train", *tiny, "--wandb", "--out", tmp_path).ok().err
    assert (tmp_path / "model.bin").read_bytes() == (run / "model.bin").read_bytes()


def test_the_real_wandb_works_offline(tiny, tmp_path):
    env = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    out = tmp_path / "run"
    output = finish(start(ROOT / "train_gpt.py", *tiny, "--wandb", "--out", out, env=env))
    assert "wandb failed" not in output
    (record,) = out.glob("wandb/offline-run-*/*.wandb")
    assert repr(metrics_of(out, "final_val_bpb")[0]).encode() in record.read_bytes()
