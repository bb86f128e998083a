"""`bese-lm train TEXT --minutes M`, and the other commands that take a plan."""

import json
import lzma
import os
import re
import shlex
import shutil
import signal
import time

import pytest

import model
from bese.data.dataset import open_dataset
from bese.errors import BeseError
from model.train.demo import demo_documents
from model.train.folder import RunFolder
from model.train.loop import Training
from model.train.own_text import OwnText
from model.train.wish import LEAST_SIZE, Wish, parse_size
from tests.commands import bese_lm
from tests.model.support import ROOT, before_step, finish, model_of, result_of, sets, torchrun

pytestmark = pytest.mark.slow

BRIEF = sets("train.iterations=6", "model.seq_len=64", "eval.ttt_rank=0")
BOOK = "\n".join(demo_documents()[0][:14])[:9000]


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "my book's.txt"
    path.write_bytes(BOOK.encode())
    return path


@pytest.fixture(scope="module")
def first(book, tmp_path_factory):
    out = tmp_path_factory.mktemp("planned") / "a run"
    return out, bese_lm("train", book, "--minutes", 1, *BRIEF, "--out", out).ok().out


def config_of(folder):
    return RunFolder(folder).saved_config()


def test_it_tells_its_plan_and_ends_with_xzs_score_and_a_sample(first):
    out, printed = first
    config, result, data = config_of(out), result_of(out), open_dataset(out / "data")
    assert f"{config.model.layers} layers of {config.model.width}" in printed.splitlines()[1]
    assert (config.train.max_seconds, config.train.iterations) == (60, 6)
    assert data.kind == "bese-words" and result["val_bytes"] == pytest.approx(900, rel=0.1)
    held = BOOK.encode()[-result["val_bytes"] :]
    assert f"takes {result['val_bpb']:.3f} bits a byte" in printed
    assert f"xz takes {8 * len(lzma.compress(held)) / len(held):.3f} on the same" in printed
    assert held.decode().split()[0] in printed.partition("A sample:")[2]


def test_the_command_that_it_prints_trains_further_on_the_same_split(first):
    out, printed = first
    _, *command = shlex.split(re.search("To go on: (.*)", printed)[1])
    said = bese_lm(*command, *BRIEF, *sets("train.iterations=20")).ok().out
    before, after = result_of(out), result_of(out.with_name("a run-more"))
    assert after["data_fingerprint"] == before["data_fingerprint"]
    assert f"start_bpb:{before['pre_quant_val_bpb']:.4f}" in said
    assert after["pre_quant_val_bpb"] < before["pre_quant_val_bpb"]


def test_text_that_the_start_has_learned_is_never_scored(first, tmp_path):
    (tmp_path / "turned.txt").write_bytes((BOOK[4000:] + BOOK[:4000]).encode())
    flags = ["--init-from", first[0], *BRIEF, "--out", tmp_path / "run"]
    bese_lm("train", tmp_path / "turned.txt", *flags).ok()
    assert result_of(tmp_path / "run")["val_text_id"] == result_of(first[0])["val_text_id"]


def test_its_config_repeats_it_and_a_moved_run_keeps_its_shards(first, tmp_path):
    bese_lm("train", "--config", first[0] / "config.toml", "--out", tmp_path / "again").ok()
    assert model_of(tmp_path / "again") == model_of(first[0])
    moved = shutil.copytree(first[0], tmp_path / "moved") / "config.toml"
    moved.write_text(moved.read_text().replace("a run", "gone"))
    bese_lm("export", moved.parent, "--out", tmp_path / "other", *sets("eval.stride=8")).ok()
    further = ["--init-from", moved.parent, "--minutes=1", *BRIEF, "--out", tmp_path / "further"]
    bese_lm("train", *further).ok()


def test_a_stopped_run_keeps_its_plan_and_refuses_other_text(book, first, tmp_path, monkeypatch):
    out, other = tmp_path / "run", tmp_path / "other.txt"
    flags = ["--minutes", 1, *BRIEF, "--out", out]
    with monkeypatch.context() as patch:
        before_step(patch, lambda step: step == 3 and os.kill(os.getpid(), signal.SIGTERM))
        assert bese_lm("train", book, *flags).status == 128 + signal.SIGTERM
    monkeypatch.setattr("model.train.planning.matrix_rate", lambda world: 1e8)
    other.write_bytes(b"New. " + BOOK.encode())
    bese_lm("train", book, *flags).refused("already holds a run")
    bese_lm("train", other, *flags, "--resume").refused("other text")
    bese_lm("train", book, *flags, "--minutes=2", "--resume").refused("train.max_seconds")
    bese_lm("train", book, *flags, "--config=demo", "--resume").refused("holds another run")
    bese_lm("train", book, *flags, "--resume").ok()
    assert model_of(out) == model_of(first[0])


def test_a_pipe_a_field_and_another_script(tmp_path):
    letters = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абцдефгхийклмнопщрстувшжыз")
    rows = [json.dumps({"body": line}) + "\n" for line in BOOK.translate(letters).split("\n\n")]
    flags = ["-", "--field", "body", *BRIEF, "--out", tmp_path]
    printed = bese_lm("train", *flags, stdin="".join(rows)).ok().out
    assert open_dataset(tmp_path / "data").kind == "bytes"
    assert f"train --minutes=6 --init-from={tmp_path} " in printed


def test_a_named_config_is_kept_and_val_is_scored_whole(book, corpus, tmp_path):
    flags = ["--config", corpus / "tiny.toml", "--val", corpus / "val.jsonl", "--size", "31kB"]
    assert "plan:" not in bese_lm("train", book, *flags, "--out", tmp_path).ok().out
    config, result = config_of(tmp_path), result_of(tmp_path)
    assert (config.model.width, config.model.vocab_size, config.train.max_seconds) == (32, 288, 0)
    assert result["val_text_id"] == open_dataset(corpus / "shards").val_text_id
    assert result["bytes_model"] <= 31_000


def test_shards_are_planned_only_with_minutes(corpus, tmp_path):
    flags = ["--data", corpus / "shards", *BRIEF]
    bese_lm("train", *flags, "--minutes", 0.5, "--out", tmp_path).ok()
    assert config_of(tmp_path).model.copy_heads and not (tmp_path / "data").exists()
    bese_lm("train", *flags, *sets("model.heads=7")).refused("model.width is 512")


def test_a_stored_model_of_another_recipe_is_fine_tuned_gently(book, run, first, tmp_path):
    flags = ["--init-from", run / "model.bin", *sets("train.iterations=6"), "--out", tmp_path]
    bese_lm("train", book, *flags).ok()
    assert config_of(tmp_path).model == config_of(run).model
    assert config_of(tmp_path).train.matrix_lr < config_of(first[0]).train.matrix_lr


@pytest.mark.parametrize("size", [LEAST_SIZE, 30_000])
def test_the_file_is_within_the_size(book, tmp_path, size):
    bese_lm("train", book, "--size", size, *sets("train.iterations=20"), "--out", tmp_path).ok()
    assert size / 2 < len(model_of(tmp_path)) <= size


def test_the_wait_for_the_compiler_is_on_the_clock(book, tmp_path, monkeypatch):
    real, clock, waited = Training.warm_up, time.perf_counter, []
    monkeypatch.setattr(Training, "warm_up", lambda self: real(self) or waited.append(100))
    monkeypatch.setattr("time.perf_counter", lambda: clock() + sum(waited))
    bese_lm("train", book, "--minutes", 4, *BRIEF, "--out", tmp_path).ok()
    assert 100 < result_of(tmp_path)["train_seconds"] < 160


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("", [], "0 bytes are too little text"),
        ("Too short.", [], "at least 1,000"),
        (BOOK, ["--size", "9kB"], "least that works is 10kB"),
        (BOOK, ["--size", "big"], "such as 500kB"),
        (BOOK, ["--minutes", "0"], "above 0"),
        (BOOK, ["--minutes", "nan"], "above 0"),
        (BOOK, ["--data", "."], "Give one"),
        (BOOK, ["--val", "absent.txt"], "no such file"),
        (BOOK, ["--val", "text.txt"], "leak check"),
        (BOOK, sets("model.heads=7"), "model.heads"),
        (BOOK, ["--size", "20kB", *sets("model.width=128")], "needs at least"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_leaves_nothing(tmp_path, monkeypatch, text, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_bytes(text.encode())
    bese_lm("train", "text.txt", *flags, "--out", "runs/new").refused(words)
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_a_users_data_folder_is_not_touched(book, corpus, tmp_path):
    own = shutil.copytree(corpus / "shards", tmp_path / "data")
    bese_lm("train", book, "--out", tmp_path).refused("would overwrite")
    assert open_dataset(own).fingerprint == open_dataset(corpus / "shards").fingerprint


@pytest.mark.parametrize(
    ("given", "size"), [("1MB", 10**6), ("1.5 kb", 1500), ("2MiB", 2**21), ("16M", 16e6), (77, 77)]
)
def test_sizes(given, size):
    assert parse_size(given) == size


def test_a_sweep_plans_once(book, tmp_path, monkeypatch):
    command = ["sweep", book, "--minutes=1", *BRIEF, "--out", tmp_path, "--seeds"]
    assert "plan: network" in bese_lm(*command, "1").ok().out
    monkeypatch.setattr("model.train.planning.matrix_rate", lambda world: 1e8)
    assert "plan:" not in bese_lm(*command, "1,2").ok().out
    one, two = (result_of(tmp_path / name) for name in ("seed1", "seed2"))
    assert one["recipe_sha256"] == two["recipe_sha256"] and one["val_bpb"] != two["val_bpb"]
    bese_lm(*command, "1,2", "--minutes=2").refused("train.max_seconds")
    bese_lm(*command, "1,2", "--config=demo").refused("holds another run")
    bese_lm("train", book, "--out", tmp_path).refused("would overwrite")


def test_a_users_plan_file_is_not_touched(book, tmp_path):
    (tmp_path / "plan.toml").write_text("base = 'demo'")
    bese_lm("sweep", book, "--out", tmp_path).refused("plan.toml")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["base = 'demo'"]


def test_flags_beat_the_environment_and_a_run_may_lie_among_its_inputs(book, tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_WALLCLOCK_SECONDS", "50")
    monkeypatch.setenv("DATA_PATH", "elsewhere")
    shutil.copy(book, tmp_path)
    flags = [tmp_path, "--minutes=1", *BRIEF]
    bese_lm("train", *flags, "--out", tmp_path / "run").ok()
    bese_lm("train", *flags, "--init-from", tmp_path / "run", "--out", tmp_path / "more").ok()
    assert config_of(tmp_path / "more").train.max_seconds == 60


def test_only_the_start_of_a_long_file_is_taken_and_the_same_is_held_out(
    book, tmp_path, monkeypatch
):
    monkeypatch.setattr("model.train.own_text.HEAD_BYTES", 3000)
    found = []
    for most in 0, 10**9:
        text = OwnText.read(Wish([str(book)]), most, tmp_path, [])
        found.append((text.size, text.val.read_bytes(), text.description))
    assert found[0][0] < 6000 < 8000 < found[1][0] and found[0][1:] == found[1][1:]


def test_a_dry_run_writes_nothing(book, tmp_path):
    report = bese_lm("rehearse", book, *BRIEF, "--json", "--out", tmp_path / "run").json()
    assert report["passed"] and report["steps"] == 6 and not [*tmp_path.iterdir()]


def test_two_ranks_share_one_plan(book, tmp_path):
    printed = finish(torchrun(2, ROOT / "train_gpt.py", book, *BRIEF, "--out", tmp_path))
    assert printed.count("plan: network") == printed.count("To go on") == 1
    assert result_of(tmp_path)["ranks"] == 2


def test_the_demo_is_planned_and_repeats_if_it_is_limited_by_steps(tmp_path, monkeypatch):
    for name, rate in ("slow", 1e9), ("fast", 1e13):
        monkeypatch.setattr("model.train.planning.matrix_rate", lambda world, rate=rate: rate)
        assert "xz takes" in bese_lm("train", *BRIEF, "--out", tmp_path / name).ok().out
    assert model_of(tmp_path / "slow") == model_of(tmp_path / "fast")
    assert "python-docs" in result_of(tmp_path / "fast")["data"]


def test_from_python(book, tmp_path):
    settings = {"train.iterations": 6, "model.seq_len": 64}
    result = model.fit(text=[book], minutes=1, size="20kB", out=tmp_path, settings=settings)
    assert result.bytes_model <= 20_000 and config_of(tmp_path).train.max_seconds == 60
    for wrong in {"minutes": "3"}, {"size": 5}, {"val": [3]}, {"text": "-"}:
        with pytest.raises(BeseError, match=next(iter(wrong))):
            model.fit(**{"text": book} | wrong)
