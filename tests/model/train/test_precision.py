import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import bese
from bese.data.prepare import prepare
from model.kernels.choose import choose_kernels, plain_kernels
from model.nn.ops import xsa
from model.train.checkpoint import decode_checkpoint
from model.train.dry_run import DryRun
from model.train.muon import orthogonalize
from model.train.schedule import Phase
from model.train.setup import choose_precision
from model.train.trainer import Trainer
from model.world import World
from tests.commands import bese_lm
from tests.model.support import (
    CPU,
    STORED,
    before_step,
    metrics_of,
    model_of,
    random_tokens,
    result_of,
    sets,
    tiny_config,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def instructions(monkeypatch):
    return lambda present: monkeypatch.setattr("model.kernels.choose.has_bf16", lambda: present)


def test_bf16_is_taken_where_the_processor_has_it_and_learns_alike(
    tiny, run, tmp_path, instructions
):
    instructions(True)
    output = bese_lm("train", *tiny, "--out", tmp_path).ok().out
    assert "precision:bf16" in output and "lacks bf16" not in output
    assert "precision:fp32" in (run / "train.log").read_text()
    ours, exact = (metrics_of(each, "train_loss") for each in (tmp_path, run))
    assert ours != exact and ours == pytest.approx(exact, abs=0.03)
    scored = bese_lm("eval", tmp_path / "model.bin", *tiny[2:], "--json").json()
    assert scored["val_bpb"] == pytest.approx(result_of(tmp_path)["val_bpb"], abs=1e-6)


@pytest.mark.parametrize("first", [False, True])
def test_a_resumed_run_keeps_its_precision(tiny, tmp_path, monkeypatch, instructions, first):
    instructions(first)
    bese_lm("train", *tiny, "--out", tmp_path / "whole").ok()
    before_step(monkeypatch, lambda step: step == 5 and signal.raise_signal(signal.SIGTERM))
    assert bese_lm("train", *tiny, "--out", tmp_path / "parts").status == 128 + signal.SIGTERM
    shutil.copytree(tmp_path / "parts", tmp_path / "asked")
    instructions(not first)
    output = bese_lm("train", *tiny, "--out", tmp_path / "parts", "--resume").ok().out
    assert model_of(tmp_path / "parts") == model_of(tmp_path / "whole")
    assert ("lacks bf16" in output) == first
    other = "fp32" if first else "bf16"
    flags = ["--out", tmp_path / "asked", "--resume", *sets(f"train.precision={other}")]
    assert f"precision:{other}" in bese_lm("train", *tiny, *flags).ok().out


def test_a_checkpoint_that_names_no_precision_goes_on_in_fp32(tmp_path, instructions):
    instructions(True)
    prepare(bese.load("bese288"), [STORED / "text.txt"], [STORED / "val.txt"], tmp_path / "data")
    shutil.copy(STORED / "checkpoint.bin", tmp_path)
    recipe = (STORED / "recipe.toml").read_text()
    (tmp_path / "config.toml").write_text(recipe.replace("[model]", "[model]\nvocab_size = 288"))
    resumed = bese_lm("train", "--data", tmp_path / "data", "--out", tmp_path, "--resume").ok()
    assert "precision:fp32" in resumed.out


def test_a_checkpoint_of_version_3_resumes_with_its_precision_and_best_weights(tmp_path):
    """Stopped after step 50 of 60, in bf16, when earlier weights had done best."""
    stored = Path(__file__).with_name("version3")
    at = decode_checkpoint((stored / "checkpoint.bin").read_bytes(), "checkpoint").position
    prepare(bese.load("bese288"), [STORED / "text.txt"], [STORED / "val.txt"], tmp_path / "data")
    run = shutil.copytree(stored, tmp_path / "run")
    output = bese_lm("train", "--data", tmp_path / "data", "--out", run, "--resume").ok().out
    assert "precision:bf16" in output and f"the weights of step {at.best_step} of 60" in output


def test_products_through_onednn_give_the_same_run(tiny, run, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("model.kernels.choose.mkl_is_narrow", lambda: True)
    monkeypatch.setattr(
        functional, "conv2d", lambda *a, real=functional.conv2d: calls.append(1) or real(*a)
    )
    monkeypatch.setattr("model.eval.predictor.choose_kernels", choose_kernels.__wrapped__)
    bese_lm("train", *tiny, "--out", tmp_path).ok()
    assert len(calls) > 12 * 13
    ours, usual = (result_of(each)["pre_quant_val_bpb"] for each in (tmp_path, run))
    assert ours == pytest.approx(usual, abs=1e-4)


def test_fp16_learns_alike_and_resumes_with_its_scale(tiny, run, tmp_path, monkeypatch):
    monkeypatch.setattr("model.train.optimizers.GROWTH_STEPS", 3)
    flags = [
        *tiny,
        *sets("train.precision=fp16", "export.method=gptq", "train.calibration_tokens=256"),
    ]
    assert "precision:fp16" in bese_lm("train", *flags, "--out", tmp_path / "whole").ok().out
    ours, exact = (metrics_of(each, "train_loss") for each in (tmp_path / "whole", run))
    assert ours != exact and ours == pytest.approx(exact, abs=0.02)
    before_step(monkeypatch, lambda step: step == 5 and signal.raise_signal(signal.SIGTERM))
    assert bese_lm("train", *flags, "--out", tmp_path / "parts").status == 128 + signal.SIGTERM
    state = decode_checkpoint((tmp_path / "parts/checkpoint.bin").read_bytes(), "it").state
    assert (state["scaler.scale"], state["scaler.sound_steps"]) == (2 * 4 * 128, 2)
    shutil.copytree(tmp_path / "parts", tmp_path / "other")
    bese_lm("train", *flags, "--out", tmp_path / "parts", "--resume").ok()
    assert model_of(tmp_path / "parts") == model_of(tmp_path / "whole")
    bese_lm(
        "train", *flags, *sets("train.precision=fp32"), "--out", tmp_path / "other", "--resume"
    ).ok()


def test_an_overflow_skips_its_step_and_halves_the_scale():
    kernels = plain_kernels(CPU, torch.float16)
    trainer = Trainer(tiny_config(), World(CPU), kernels, 0.2, compiled=False)
    passes, phase = trainer.passes(random_tokens(8, 17)), Phase(1.0, 0.9, True, False)

    def step():
        before = trainer.state()
        assert trainer.step(passes, phase, 1).isfinite()
        changed = {
            name for name, x in trainer.state().items() if not x.equal(before.get(name, x + 1))
        }
        return {name.partition(".")[0] for name in changed}

    usual, trainer.scaler.scale = trainer.scaler.scale, 2.0**30
    assert step() == {"scaler"} and trainer.scaler.scale == 2**29
    assert Trainer(tiny_config(), World(CPU), kernels, 0.2, False).fits(trainer.state())
    trainer.scaler.scale = usual
    assert step() == {"scaler", "weight", "average", "muon", "adamw"}
    trainer.scaler.scale = 2.0**30
    assert step() == {"scaler"}


def test_a_run_logs_a_skipped_step_and_goes_on(tiny, tmp_path, monkeypatch):
    real = Trainer.move

    def move(trainer, loss, phase, number):
        if number == 3:
            trainer.weights["wq"].grad[0, 0, 0] = torch.inf
        return real(trainer, loss, phase, number)

    monkeypatch.setattr(Trainer, "move", move)
    output = bese_lm("train", *tiny, *sets("train.precision=fp16"), "--out", tmp_path).ok().out
    assert output.count("skipped step") == 1 and "skipped step 3, " in output
    assert result_of(tmp_path)["val_loss"] < metrics_of(tmp_path, "train_loss")[0] - 0.2


def test_fp16_orthogonalises_a_gradient_that_it_could_not_hold():
    x = 1e-9 * torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0))
    x[0, 3], upright = 0, torch.zeros(2, 1, 1).bool()
    found, exact = (orthogonalize(x, upright, True, True, fp16) for fp16 in (True, False))
    assert found.dtype == torch.float16 and (found - exact).norm() < 0.03 * exact.norm()


def test_fp16_holds_large_and_zero_values_in_xsa():
    heads, v = torch.ones(1, 2, 2, 64).half(), torch.tensor([100.0, 0.0]).half().view(1, 2, 1, 1)
    found = xsa(heads, v.expand(1, 2, 1, 64), None, lambda x: x)
    assert found[0, :, 0].tolist() == pytest.approx([0, 1], abs=1e-3)


@pytest.mark.parametrize(("earlier", "now"), [("bf16", "fp16"), ("fp32", "fp32"), ("", "fp16")])
def test_a_run_resumed_on_a_t4_leaves_only_bf16(monkeypatch, earlier, now):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert choose_precision(tiny_config(), World(torch.device("cuda")), earlier) == now


def test_another_precision_is_refused(tiny, tmp_path):
    refused = bese_lm("train", *tiny, "--out", tmp_path, *sets("train.precision=fp8"))
    refused.refused("train.precision", "auto, bf16, fp16 or fp32")


def test_a_failure_to_compile_is_a_fault_of_a_dry_run_only_on_a_gpu(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("model.train.setup.compiler_problem", lambda device: "not on Python 9")
    command = ["rehearse", *tiny, "--out", tmp_path / "run", "--json", *sets("train.compile=true")]
    found = bese_lm(*command).json()
    assert found["passed"] and "not on Python 9" in str(found["warnings"])
    judge = DryRun.judge

    def on_a_gpu(rehearsal):
        with monkeypatch.context() as patch:
            patch.setattr(type(rehearsal.world), "on_gpu", True)
            judge(rehearsal)

    monkeypatch.setattr(DryRun, "judge", on_a_gpu)
    failed = bese_lm(*command)
    assert failed.status == 1 and "not on Python 9" in str(json.loads(failed.out)["faults"])
