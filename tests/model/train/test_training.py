import lzma
import os
import re
import shutil
import signal
import sys
import time

import pytest
import torch

import bese
from bese.data.prepare import prepare
from model.train.demo import demo_documents
from model.train.folder import RunFolder
from model.train.schedule import Clock
from tests.commands import bese_lm
from tests.model.support import (
    ROOT,
    TIGHT_CAP,
    before_step,
    finish,
    metrics_of,
    model_of,
    result_of,
    sets,
    start,
)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_run_folder_and_its_log_lines(run):
    names = {
        "config.toml",
        "train.log",
        "metrics.jsonl",
        "model.bin",
        "result.json",
        "train_gpt.py",
        "starts.json",
        "weights.bin",
    }
    assert {path.name for path in run.iterdir()} == names
    result, log = result_of(run), (run / "train.log").read_text()
    timing = r" train_time:\d+ms step_avg:\d+\.\d\dms"
    for pattern in (
        r"step:3/12 train_loss:\d\.\d{4}" + timing,
        r"step:6/12 val_loss:\d\.\d{4} val_bpb:\d\.\d{4}" + timing,
        rf"Total submission size int6\+lzma: {result['bytes_total']} bytes",
        rf"final_int6_roundtrip_exact val_loss:\S+ val_bpb:{result['roundtrip_val_bpb']:.8f}",
        rf"final_int6_sliding_window_exact val_loss:\S+ val_bpb:{result['val_bpb']:.8f}",
        "recurrence:on from_step:6",
        "qat:on from_step:10",
    ):
        assert re.search(f"^{pattern}$", log, re.MULTILINE), pattern
    assert result["bytes_model"] == len(model_of(run)) <= 32_000
    assert result["bytes_code"] == (run / "train_gpt.py").stat().st_size
    assert result["lossless"] and "lossy" not in log


@pytest.mark.slow
def test_the_last_line_names_the_pass_that_ran(tiny, tmp_path):
    bese_lm("train", *tiny, "--out", tmp_path, *sets("eval.by_document=true")).ok()
    log = (tmp_path / "train.log").read_text()
    assert log.splitlines()[-1].startswith("final_int6_by_document_exact val_loss:")
    assert "sliding_window" not in log


def test_a_seed_repeats_its_model_file_and_another_does_not(tiny, run, sweep, tmp_path):
    bese_lm("train", *tiny, "--out", tmp_path, "--seed", 1337).ok()
    assert model_of(tmp_path) == model_of(run) != model_of(sweep / "seed1")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_a_checkpoint_and_resuming_ends_the_same(
    tiny, run, tmp_path, monkeypatch, number
):
    inherited = signal.signal(number, signal.SIG_DFL)  # the tests may be running under nohup
    with monkeypatch.context() as patch:
        before_step(patch, lambda step: step == 7 and os.kill(os.getpid(), number))
        stopped = bese_lm("train", *tiny, "--out", tmp_path)
    signal.signal(number, inherited)
    assert stopped.status == 128 + number and "--resume" in stopped.out
    assert not (tmp_path / "result.json").exists()
    assert "resumed after step 7" in bese_lm("train", "--out", tmp_path, "--resume").ok().out
    assert model_of(tmp_path) == model_of(run)
    assert metrics_of(tmp_path, "train_loss") == metrics_of(run, "train_loss")


@pytest.mark.slow
def test_a_killed_run_resumes_from_its_last_checkpoint(tiny, tmp_path):
    flags = [*tiny, *sets("train.iterations=60", "train.checkpoint_every=7")]
    process = start(ROOT / "train_gpt.py", *flags, "--out", tmp_path / "killed")
    next(line for line in process.stdout if line.startswith("step:10/"))
    process.kill()
    finish(process, -signal.SIGKILL)
    resumed = bese_lm("train", *flags, "--out", tmp_path / "killed", "--resume").ok()
    assert "resumed after step" in resumed.out
    bese_lm("train", *flags, "--out", tmp_path / "whole").ok()
    assert model_of(tmp_path / "killed") == model_of(tmp_path / "whole")
    assert metrics_of(tmp_path / "killed", "step") == metrics_of(tmp_path / "whole", "step")


@pytest.mark.slow
def test_reading_each_loss_one_step_late_as_on_a_gpu_changes_nothing(
    tiny, run, tmp_path, monkeypatch
):
    class Late(Clock):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.in_flight = 1

    monkeypatch.setattr("model.train.loop.Clock", Late)
    bese_lm("train", *tiny, "--out", tmp_path).ok()
    assert model_of(tmp_path) == model_of(run)
    for key in ("step", "train_loss", "val_bpb"):
        assert metrics_of(tmp_path, key) == metrics_of(run, key)


@pytest.mark.slow
@pytest.mark.parametrize("durations", [[1.0], [7.0], [2.0, 9.0, 3.0], [0.5] * 40 + [1.0] * 200])
def test_the_clock_cap_is_never_passed(tiny, tmp_path, monkeypatch, durations):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    before_step(monkeypatch, lambda n: now.insert(0, now[0] + durations[(n - 1) % len(durations)]))
    flags = sets("train.iterations=1000", "train.max_seconds=60", "train.val_every=0")
    output = bese_lm("train", *tiny, "--out", tmp_path, *flags).ok().out
    result = result_of(tmp_path)
    spent = sum(durations[step % len(durations)] for step in range(result["steps"]))
    assert 60 - 2.1 * max(durations) - 0.25 <= result["train_seconds"] == spent <= 60
    assert "recurrence:on" in output and "qat:on" in output


@pytest.mark.slow
def test_a_run_resumed_on_slower_hardware_keeps_to_its_cap(tiny, tmp_path, monkeypatch):
    now, pace = [0.0], [1.0]

    def tick(step):
        now[0] += pace[0]
        if step == 15:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    before_step(monkeypatch, tick)
    command = [
        "train",
        *tiny,
        "--out",
        tmp_path,
        *sets("train.iterations=99", "train.max_seconds=20"),
    ]
    assert bese_lm(*command).status == 128 + signal.SIGTERM
    pace[0] = 8.0
    bese_lm(*command, "--resume").ok()
    assert (result_of(tmp_path)["steps"], result_of(tmp_path)["train_seconds"]) == (15, 15)


@pytest.mark.slow
def test_training_goes_on_over_many_epochs_of_a_shard_shorter_than_a_batch(corpus, tmp_path):
    (tmp_path / "train.txt").write_text("one small shard, read again and again")
    inputs = [tmp_path / "train.txt"], [corpus / "val.jsonl"]
    prepare(bese.load("bese288"), *inputs, tmp_path / "data")
    flags = [
        "--config",
        corpus / "tiny.toml",
        "--data",
        tmp_path / "data",
        "--out",
        tmp_path / "run",
    ]
    bese_lm("train", *flags, *sets("train.iterations=40")).ok()
    losses = metrics_of(tmp_path / "run", "train_loss")
    assert len(losses) == 40 and losses[-1] < 0.5 < 5 < losses[0]


@pytest.mark.slow
def test_a_lossy_score_says_so_wherever_it_appears(corpus, tmp_path):
    flags = ["--config", corpus / "tiny.toml", "--data", corpus / "lossy", "--out", tmp_path]
    output = bese_lm("train", *flags).ok().out
    output += bese_lm("eval", tmp_path / "model.bin", "--val", corpus / "val.jsonl").ok().out
    scores = [line for line in output.splitlines() if "val_bpb" in line]
    assert len(scores) > 4 and all(line.endswith(" lossy") for line in scores)
    assert result_of(tmp_path)["lossless"] is False
    assert set(metrics_of(tmp_path, "lossless")) == {False}


def test_a_loss_that_is_not_finite_stops_the_run(tiny, tmp_path):
    failed = bese_lm("train", *tiny, "--out", tmp_path, *sets("train.scalar_lr=1e30"))
    failed.refused("not finite at step", "train.scalar_lr")
    assert not (tmp_path / "model.bin").exists()


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("fault", ["cut", "altered", "of another tokenizer"])
def test_a_bad_shard_is_refused(corpus, tmp_path, split, fault):
    data = shutil.copytree(corpus / "shards", tmp_path / "data")
    shard = data / f"fineweb_{split}_000000.bin"
    blob = shard.read_bytes()
    shard.write_bytes(
        {
            "cut": blob[:-10],
            "altered": blob[:1100] + bytes([blob[1100] ^ 1]) + blob[1101:],
            "of another tokenizer": (corpus / "lossy" / shard.name).read_bytes(),
        }[fault]
    )
    flags = ["--config", corpus / "tiny.toml", "--data", data, "--out", tmp_path / "run"]
    bese_lm("train", *flags).refused(shard.name)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_shards_of_another_tokenizer_of_the_same_size_are_refused(
    tiny, corpus, tmp_path, monkeypatch
):
    out = ["--out", tmp_path / "run"]
    published = ["--config", "bese_published", "--data", corpus / "shards"]
    bese_lm("train", *published, *out).refused("bese-lossy", "tokenizer")
    bese_lm("train", *tiny, *out, *sets(TIGHT_CAP)).refused("--resume")
    bese_lm("train", *tiny, *out, "--resume", "--data", corpus / "lossy").refused("other shards")
    bese.load("bese288-lossy").save(tmp_path / "other.json")
    monkeypatch.setenv("TOKENIZER_PATH", str(tmp_path / "other.json"))
    bese_lm("train", *tiny, "--out", tmp_path / "new").refused("another tokenizer", "other.json")


def test_a_folder_that_holds_another_run_is_left_alone(tiny, run, corpus):
    before = snapshot(run)
    bese_lm("train", *tiny, "--out", run).refused(str(run), "--out", "--resume")
    bese_lm("train", *tiny, "--out", run, "--resume", "--seed", 2).refused("train.seed is 1337")
    bese_lm("train", *tiny, "--out", run, "--resume", "--data", corpus / "lossy").refused("shards")
    assert "finished" in bese_lm("train", *tiny, "--out", run, "--resume").ok().out
    assert snapshot(run) == before


def test_a_users_own_files_are_not_overwritten(tiny, tmp_path):
    (tmp_path / "train_gpt.py").write_text("mine")
    bese_lm("train", *tiny, "--out", tmp_path, "--resume").refused("train_gpt.py")
    bese_lm("train", *tiny, "--out", tmp_path / "train_gpt.py").refused("is a file")
    assert snapshot(tmp_path) == {tmp_path / "train_gpt.py": b"mine"}


def test_a_run_in_progress_cannot_be_resumed_beside_itself(tiny, tmp_path):
    with RunFolder(tmp_path).locked():
        bese_lm("train", *tiny, "--out", tmp_path, "--resume").refused("another run is using")


def test_a_damaged_checkpoint_is_refused_and_kept(tiny, tmp_path):
    command = ["train", *tiny, "--out", tmp_path, "--resume"]
    bese_lm(*command, *sets(TIGHT_CAP)).refused()
    (tmp_path / "checkpoint.bin").write_bytes((tmp_path / "checkpoint.bin").read_bytes()[:-9])
    before = snapshot(tmp_path)
    bese_lm(*command).refused("checkpoint.bin", "damaged")
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_default_folders(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bese_lm("train", *tiny, "--resume").refused("--out")
    bese_lm("train", *tiny, "--seed", 4).ok()
    assert "finished" in bese_lm("train", *tiny, "--seed", 4, "--resume").ok().out
    monkeypatch.setenv("RUN_ID", "mine")
    bese_lm("train", *tiny).ok()
    names = sorted(path.name for path in (tmp_path / "logs").iterdir())
    assert len(names) == 2 and names[0] == "mine" and names[1].startswith("tiny-seed4-")


@pytest.mark.slow
def test_official_shards_train_without_a_manifest(shared, corpus, tmp_path, monkeypatch):
    model = shared / "challenge" / "fineweb_1024_bpe.model"
    prepare(bese.load(model), [corpus / "train.jsonl"], [corpus / "val.jsonl"], tmp_path / "made")
    (tmp_path / "data").mkdir()
    shutil.copy(tmp_path / "made" / "fineweb_train_000000.bin", tmp_path / "data")
    shutil.copy(shared / "challenge" / "fineweb_val_000000.bin", tmp_path / "data")
    monkeypatch.setenv("DATA_PATH", str(tmp_path / "data"))
    monkeypatch.setenv("TOKENIZER_PATH", str(model))
    flags = sets("export.max_model_bytes=200000", "eval.stride=16", "train.val_every=0")
    flags += sets("model.layers=1", "model.loop_layers=0", "model.width=16")
    bese_lm("train", "--config", corpus / "tiny.toml", "--out", tmp_path / "run", *flags).ok()
    result = result_of(tmp_path / "run")
    assert (result["val_tokens"], result["val_bytes"]) == (233_503, 570_218)
    assert result["normalization"] == "challenge"
    assert result["lossless"] and not result["official_validation"]


def test_the_demos_splits_share_no_paragraph():
    train, val = ({p for text in part for p in text.split("\n\n")} for part in demo_documents())
    assert len(train) > 1000 and len(val) > 100 and not train & val


@pytest.mark.slow
def test_a_shortened_demo_beats_xz(tmp_path):
    flags = sets(
        "train.iterations=100", "train.max_seconds=0", "eval.stride=128", "eval.ttt_rank=0"
    )
    output = bese_lm("train", "--config=demo", "--out", tmp_path, *flags).ok().out
    text, result = "".join(demo_documents()[1]).encode(), result_of(tmp_path)
    assert result["val_bytes"] == len(text)
    assert result["val_bpb"] < 8 * len(lzma.compress(text, preset=9)) / len(text)
    assert "recurrence:on" in output and "qat:on" in output


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    output = bese_lm("train", *tiny, "--out", tmp_path, terminal=True).ok().out
    assert re.search(r"step 12  loss .*\d\d%", output) and "final_int6_roundtrip_exact" in output
    assert "%" not in (tmp_path / "train.log").read_text()


@pytest.mark.slow
def test_a_run_resumed_elsewhere_names_all_its_hardware_and_code(tiny, tmp_path, monkeypatch):
    command = ["train", *tiny, "--out", tmp_path / "run", "--resume"]
    with monkeypatch.context() as patch:
        patch.setattr("model.world.World.hardware", lambda _: "16x other")
        patch.setattr("model.train.script.STAMP", "Another version.")
        bese_lm(*command, *sets(TIGHT_CAP)).refused("--resume")
    bese_lm(*command).ok()
    assert result_of(tmp_path / "run")["hardware"].startswith("16x other; CPU")
    credits = ["--author", "Team A", "--github-id", "team-a"]
    bese_lm("pack", tmp_path / "run", "--out", tmp_path / "entry", *credits).refused(
        "different code"
    )


@pytest.mark.slow
def test_a_run_that_scores_too_slowly_can_be_scored_again(tiny, tmp_path, monkeypatch):
    command = ["train", *tiny, "--out", tmp_path / "run", "--resume"]
    with monkeypatch.context() as patch:
        patch.setattr("model.train.run.MAX_SECONDS", 0)
        assert "warning: scoring took over" in bese_lm(*command).ok().out
    slow = result_of(tmp_path / "run")
    assert "Nothing to do" in bese_lm(*command).ok().out
    assert "train_loss" not in bese_lm(*command, *sets("eval.stride=16")).ok().out
    again = result_of(tmp_path / "run")
    assert again["val_bpb"] != slow["val_bpb"] and again["train_seconds"] == slow["train_seconds"]
    assert not (tmp_path / "run" / "checkpoint.bin").exists()
    credits = ["--author", "Team A", "--github-id", "team-a"]
    bese_lm("pack", tmp_path / "run", "--out", tmp_path / "entry", *credits).ok()
    bese_lm("check", tmp_path / "entry").ok()


def test_a_missing_entropy_coder_is_found_before_training(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "constriction", None)
    failed = bese_lm("train", *tiny, "--out", tmp_path / "run", *sets("export.coder=ans"))
    failed.refused("pip install constriction")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_running_out_of_gpu_memory_names_the_setting_that_helps(tiny, tmp_path, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("model.eval.predictor.Predictor.logits", exhausted)
    bese_lm("train", *tiny, "--out", tmp_path / "scoring").refused("eval.batch_tokens")
    before_step(monkeypatch, exhausted)
    bese_lm("train", *tiny, "--out", tmp_path / "training").refused("train.micro_batch_tokens")
