"""The parts of `frontier` and `baseline`, from training to a checked submission."""

import os
import re
import signal
import tomllib

import pytest

from model.nn.gpt import GPT
from model.nn.network import declarations
from model.recipes import CONFIG_FOLDER, load_config
from model.settings import apply_settings
from tests.commands import bese_lm
from tests.model.support import (
    ROOT,
    TEXT,
    before_step,
    compress,
    decompress,
    finish,
    result_of,
    sets,
    start,
    tight_cap,
)

pytestmark = pytest.mark.slow

SHRUNK = sets(
    *("model.layers=2", "model.width=32", "model.heads=2", "model.kv_heads=1", "model.rope_dims=8"),
    *("model.seq_len=64", "train.batch_tokens=256", "eval.stride=32", "train.compile=false"),
    *("train.iterations=8", "train.max_seconds=0", "train.calibration_tokens=1024"),
    *("train.threads=1", "train.checkpoint_every=3"),
)


def shrunk(name, corpus, out):
    return ["--config", name, "--data", corpus / "shards", "--out", out, *SHRUNK]


@pytest.mark.parametrize(
    ("name", "vocab", "millions"), [("baseline", 1024, 17.1), ("frontier", 8192, 35.9)]
)
def test_sizes_are_the_published_ones(name, vocab, millions):
    config = load_config(CONFIG_FOLDER / f"{name}.toml", {"model.vocab_size": vocab})
    config = apply_settings(config, {"model.copy_heads": 0})  # which is ours
    count = sum(each.shape.numel() for each in declarations(GPT, config.model).values())
    assert round(count / 1e6, 1) == millions


@pytest.mark.parametrize("name", ["baseline", "frontier"])
def test_each_way_of_scoring_passes_check_and_compresses_to_its_score(name, corpus, tmp_path):
    run, entry = tmp_path / "run", tmp_path / "entry"
    bese_lm("train", *shrunk(name, corpus, run)).ok()
    bese_lm("pack", run, "--out", entry, "--author", "Team A", "--github-id", "team-a").ok()
    report = bese_lm("check", entry, "--data", corpus / "shards", "--json").json()
    assert {rule["status"] for rule in report["rules"]} == {"PASS"}
    assert ("constriction" in (entry / "requirements.txt").read_text()) == (name != "baseline")
    compress(run, tmp_path, bytes(range(100, 140)) + TEXT[:100])
    decompress(run, tmp_path).ok()
    assert (tmp_path / "back").read_bytes() == (tmp_path / "plain.txt").read_bytes()


def test_the_trellis_fills_the_cap_and_survives_a_stop_and_a_failed_export(
    corpus, tmp_path, monkeypatch
):
    cap = sets("export.max_model_bytes=20000")
    bese_lm("train", *shrunk("frontier", corpus, tmp_path / "whole"), *cap).ok()
    assert 19_900 <= result_of(tmp_path / "whole")["bytes_model"] <= 20_000
    command = ["train", *shrunk("frontier", corpus, tmp_path / "broken"), "--resume"]
    with monkeypatch.context() as patch:
        before_step(patch, lambda step: step == 4 and os.kill(os.getpid(), signal.SIGTERM))
        assert bese_lm(*command, *cap).status == 128 + signal.SIGTERM
    tight = tight_cap(bese_lm(*command, *sets("export.max_model_bytes=99")).err)
    bese_lm(*command, *tight).refused("--resume")
    bese_lm(*command, *cap).ok()
    whole, broken = ((tmp_path / name / "model.bin").read_bytes() for name in ("whole", "broken"))
    assert whole == broken


def test_the_gpu_benchmark_runs_small_with_only_torch_numpy_and_numba(tmp_path):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    absent = {re.match(r"\w+", line)[0].replace("markdown", "markdown_it") for line in declared}
    absent -= {"torch", "filelock", "numpy", "numba"}  # filelock comes with torch
    hide = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    env = {"PYTHONPATH": str(tmp_path)}
    output = finish(start(ROOT / "benchmarks" / "gpu.py", "--small", env=env, cwd=tmp_path))
    assert output.count("SKIP frontier: export by trellis needs constriction") == 2
    assert output.count("PASS") == 7 and "FAIL" not in output
    assert output.count("recurrence") == 4 and output.count("final scoring") == 2
