"""Runs that are short, overfitted, diverged or cut off do not end as if all were well."""

import json
import os
import re
import shutil
import signal

import numpy as np
import pytest

import bese
from bese.data.prepare import prepare
from model.config import TrainConfig
from model.train import log
from model.train.demo import demo_documents
from model.train.loader import ShardLoader
from model.train.schedule import Schedule
from tests.commands import bese_lm
from tests.model.support import (
    ROOT,
    before_step,
    finish,
    free_port,
    metrics_of,
    model_of,
    result_of,
    ring_of,
    sets,
    start,
)

pytestmark = pytest.mark.slow
QUIET = sets("train.val_every=0", "train.checkpoint_every=0", "eval.stride=16")


def test_a_short_run_exports_weights_about_as_good_as_its_last(tiny, tmp_path):
    scores = {}
    flags = [*tiny, *QUIET, *sets("train.iterations=80", "train.ema_decay=0.9965")]
    for name, change in {"usual": [], "last": ["ema_decay=0"], "whole": ["span_share=1e6"]}.items():
        changes = sets(*(f"train.{each}" for each in change))
        bese_lm("train", *flags, *changes, "--out", tmp_path / name).ok()
        scores[name] = result_of(tmp_path / name)["pre_quant_val_bpb"]
    assert scores["usual"] < scores["last"] + 0.02 < scores["whole"] - 0.05


def test_spans_of_steps_shrink_only_in_a_run_too_short_for_them():
    schedule = Schedule(TrainConfig(warmup_steps=500, warmdown_steps=0))
    full, short = schedule.phase(249, 249 / 4000), schedule.phase(49, 49 / 100)
    assert (full.ema_decay, full.rate) == (0.9965, 0.5)
    assert (short.ema_decay, short.rate) == (pytest.approx(7 / 8), pytest.approx(1))
    assert schedule.phase(1000, 0.25, grown_at=985).rate == 0.5
    assert schedule.phase(70, 0.7, grown_at=67).rate == pytest.approx(4 / 8)


@pytest.mark.parametrize("sizes", [(1000,), (63, 1, 500, 436), (100,) * 10])
def test_held_out_pieces_come_from_all_over_and_leave_the_rest_in_order(sizes):
    ring = ring_of(*sizes)
    held = ring.split_off(80)
    kept, taken = ring.read(0, ring.size), held.read(0, held.size)
    assert len(taken) == 80 and set(taken // 125) == set(range(8))
    assert kept.tolist() == np.setdiff1d(np.arange(1000), taken).tolist()


@pytest.fixture(scope="module")
def little(corpus, tmp_path_factory):
    """The flags of a run that reads 3 kB about twenty times."""
    folder = tmp_path_factory.mktemp("little")
    (folder / "train.txt").write_text("\n\n".join(demo_documents()[0])[:3000])
    prepare(bese.load("bese288"), [folder / "train.txt"], [corpus / "val.jsonl"], folder / "data")
    long = sets("train.iterations=150", "train.batch_tokens=256", "train.log_every=50")
    return ["--config", corpus / "tiny.toml", "--data", folder / "data", *QUIET, *long]


def test_on_too_little_text_the_best_weights_are_exported(little, tmp_path, monkeypatch):
    bese_lm("train", *little, *sets("train.held_out_share=0"), "--out", tmp_path / "last").ok()
    reads, real = {}, ShardLoader.windows

    def watched(loader, numbers):
        reads[loader.ring.size] = loader.ring.read(0, loader.ring.size)
        return real(loader, numbers)

    monkeypatch.setattr(ShardLoader, "windows", watched)
    output = bese_lm("train", *little, "--out", tmp_path / "best").ok().out
    best, last = (result_of(tmp_path / name)["val_bpb"] for name in ("best", "last"))
    assert best < last - 0.3
    assert "text was too small" in "".join(output.splitlines()[-5:])
    # What judges is training text, and what is trained on is the rest of it.
    shard = next(little[3].glob("*train*.bin"))
    whole = np.sort(np.fromfile(shard, np.uint16, offset=1024))
    assert len(reads) == 2 and np.array_equal(np.sort(np.concatenate([*reads.values()])), whole)

    before_step(monkeypatch, lambda step: step == 120 and signal.raise_signal(signal.SIGTERM))
    assert bese_lm("train", *little, "--out", tmp_path / "parts").status == 128 + signal.SIGTERM
    bese_lm("train", *little, "--out", tmp_path / "parts", "--resume").ok()
    assert model_of(tmp_path / "parts") == model_of(tmp_path / "best")


def test_a_run_that_is_still_learning_exports_its_last_weights(little, tmp_path):
    output = bese_lm("train", *little, *sets("train.iterations=12"), "--out", tmp_path).ok().out
    assert "note:" not in output


def test_the_last_lines_say_when_the_clock_cut_the_steps_short(tiny, run, tmp_path):
    flags = sets("train.iterations=250000", "train.max_seconds=2", "train.log_every=100")
    lines = bese_lm("train", *tiny, *QUIET, *flags, "--out", tmp_path).ok().out.splitlines()
    steps = result_of(tmp_path)["steps"]
    assert f"the clock ended training after {steps:,} of 250,000 steps" in "".join(lines[-5:])
    assert "the clock ended" not in (run / "train.log").read_text()


def test_a_diverged_run_fails_and_so_does_resuming_it(tiny, tmp_path):
    command = ["train", *tiny, *sets("train.table_lr=35"), "--out", tmp_path, "--resume"]
    for _ in range(2):
        failed = bese_lm(*command)
        failed.refused("training diverged", "uniform guess", "train.table_lr")
        assert "--resume" not in failed.err and not (tmp_path / "result.json").exists()


def test_diverged_adapting_fails_with_advice_that_leads_on(tiny, corpus, tmp_path):
    adapting = sets("eval.by_document=true", "eval.ttt_rank=8", "eval.ttt_chunk=4")
    wild = sets("eval.ttt_adapters=learned", "eval.ttt_rate=1")
    command = ["train", *tiny, *adapting, "--out", tmp_path, "--resume"]
    bese_lm(*command, *wild).refused("test-time training diverged", "eval.ttt_rate", "--resume")
    assert not (tmp_path / "result.json").exists()
    assert "step:1/" not in bese_lm(*command, *sets("eval.ttt_rate=0.001")).ok().out
    assert len(metrics_of(tmp_path, "final_val_bpb")) == 1
    assert len(metrics_of(tmp_path, "val_bpb")) == 2  # after steps 6 and 12, once each
    scoring = ["eval", tmp_path / "model.bin", "--val", corpus / "val.jsonl"]
    bese_lm(*scoring, *wild).refused("test-time training diverged", "eval.ttt_rate")


def test_so_does_adapting_that_is_far_worse_than_none_but_better_than_a_guess(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(" ".join(demo_documents()[1]).split())[:3500])
    scoring = ["eval", ROOT / "logs/seed1337", "--val", tmp_path / "text.txt"]
    bese_lm(*scoring, *sets("eval.ttt_rate=0.02")).refused("test-time training diverged")


@pytest.mark.parametrize("method", ["nearest", "gptq", "trellis"])
def test_an_impossible_cap_is_refused_before_training(tiny, tmp_path, method):
    flags = sets(f"export.method={method}", "export.max_model_bytes=8000")
    bese_lm("train", *tiny, *flags, "--out", tmp_path / "run").refused("export.max_model_bytes")
    assert not (tmp_path / "run").exists()


def test_export_and_scoring_show_progress_that_the_log_does_not_keep(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(log, "QUIET_SECONDS", -1)
    output = bese_lm("train", *tiny, "--out", tmp_path).ok().out
    assert re.search(r"(?s)export: tried [\d,]+ bytes.*final pass: \d+%", output)
    assert "final pass:" not in (tmp_path / "train.log").read_text()


def test_a_path_that_is_not_utf8_is_refused_or_works(tiny, corpus, tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    shutil.copytree(corpus / "shards", odd)
    bese_lm("train", *tiny, "--data", odd, "--out", tmp_path / "run").refused("data.path", "UTF-8")
    assert not (tmp_path / "run").exists()
    bese_lm("train", *tiny, "--out", odd / "run").ok()


def two_nodes(corpus, folders, *flags):
    """Each rank in a folder of its own, with shards under the same name."""
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [ROOT / "train_gpt.py", "--config", corpus / "tiny.toml", "--data=data", "--out=run"]
    return [
        start(*command, *flags, env=place | {"RANK": str(rank)}, cwd=folder)
        for rank, folder in enumerate(folders)
    ]


def test_ranks_with_other_shards_are_refused_before_the_first_step(corpus, tmp_path):
    shutil.copytree(corpus / "shards", tmp_path / "a/data")
    inputs = {name: [corpus / f"{name}.jsonl"] for name in ("train", "val")}
    inputs["train"] = [tmp_path / "other.jsonl"]
    inputs["train"][0].write_text(json.dumps({"text": "Quite another text. " * 50}))
    prepare(bese.load("bese288"), inputs["train"], inputs["val"], tmp_path / "b/data")
    for rank in two_nodes(corpus, [tmp_path / "a", tmp_path / "b"]):
        output = finish(rank, status=1)
        assert "rank 1 has other shards" in output and "step:" not in output


def test_a_rank_whose_partner_died_says_so(corpus, tmp_path):
    shutil.copytree(corpus / "shards", tmp_path / "data")
    first, second = two_nodes(corpus, [tmp_path] * 2, *sets("train.iterations=99999"))
    assert any(line.startswith("step:2/") for line in first.stdout)
    second.kill()
    finish(second, status=None)
    output = finish(first, status=1)
    assert "lost another rank" in output and "--resume" in output and "Traceback" not in output
