import sys
import types

import pytest

from model.train.folder import RunFolder
from tests.commands import bese_lm
from tests.model.support import (
    ROOT,
    finish,
    metrics_of,
    sets,
    start,
)

pytestmark = pytest.mark.slow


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
