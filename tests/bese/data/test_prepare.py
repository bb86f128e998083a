import errno
import gzip
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from bese import BeseError
from bese.data.building.screen import Wording
from bese.data.building.workspace import Workspace
from bese.data.dataset import open_dataset
from bese.data.prepare import prepare
from tests.bese.data.support import contents, jsonl, prose, texts_of, tokens_of, write
from tests.commands import run_bese

TRAIN, VAL = prose(120, seed=1), prose(10, seed=2)
OPTIONS = [{}, {"easy_to_hard": True, "quality_filter": True, "train_tokens": 40_000}]


def test_the_official_shard_is_reproduced(shared, tmp_path):
    model, text = shared / "challenge/fineweb_1024_bpe.model", shared / "web/val.jsonl.gz"
    status, report = run_bese(
        "prepare", "--tokenizer", model, "--val", text, "--out", tmp_path
    ).merged()
    assert status == 0 and "570,218" in report and "lossy" not in report
    name = "fineweb_val_000000.bin"
    assert (tmp_path / name).read_bytes() == (shared / "challenge" / name).read_bytes()
    alone = open_dataset(shared / "challenge", model, need_train=False)
    assert (alone.val_bytes, alone.val_tokens, alone.val_documents) == (570_218, 233_504, 200)
    assert alone.val_text_id == open_dataset(tmp_path, need_train=False).val_text_id
    assert alone.lossless and alone.normalization == "challenge" and not alone.official


@pytest.mark.parametrize("shard_tokens", [150, 7001, 10**8])
def test_the_manifest_describes_the_shards(tok, corpus, tmp_path, small_batches, shard_tokens):
    out = tmp_path / "out"
    prepare(tok, *corpus, out, shard_tokens=shard_tokens)
    manifest = json.loads((out / "manifest.json").read_text())
    for split, texts in (("train", TRAIN), ("val", VAL)):
        assert np.array_equal(tokens_of(out, split), tok.encode_stream(texts))
        sizes = iter(len(text.encode()) for text in texts)
        for entry in manifest[split]["shards"]:
            data = (out / entry["name"]).read_bytes()
            header, tokens = np.frombuffer(data, "<i4", 256), np.frombuffer(data[1024:], "<u2")
            assert header.tolist() == [20240520, 1, len(tokens)] + [0] * 253
            assert entry["tokens"] == len(tokens) <= shard_tokens
            assert entry["sha256"] == hashlib.sha256(data).hexdigest()
            assert entry["bytes"] == sum(next(sizes) for token in tokens if token == tok.bos_id)
    for shard in open_dataset(out).train:
        shard.verify()
    assert (out / "tokenizer.json").read_bytes() == tok.to_bytes()
    assert str(tmp_path) not in json.dumps(manifest)


@pytest.mark.parametrize("options", OPTIONS)
def test_workers_and_batches_change_nothing(tok, corpus, tmp_path, monkeypatch, options):
    prepare(tok, *corpus, tmp_path / "one", workers=1, shard_tokens=9000, **options)
    monkeypatch.setattr("bese.data.encode.BATCH_CHARACTERS", 2000)
    prepare(tok, *corpus, tmp_path / "four", workers=4, shard_tokens=9000, **options)
    assert contents(tmp_path / "one") == contents(tmp_path / "four")


KILLED_RUN = """
import os, sys, bese
from bese.data import encode, prepare
from bese.data.building import workspace
encode.BATCH_CHARACTERS = 3000
save = workspace.Workspace.save
workspace.Workspace.save = lambda self, state: (
    save(self, state) if state["position"] < 60 else os.kill(os.getpid(), 9)
)
train, val, out = sys.argv[1:]
prepare.prepare(bese.load("bese288"), [train], [val], out, shard_tokens=9000)
"""


@pytest.mark.slow
def test_a_killed_run_is_unfinished_and_resumes(tok, corpus, tmp_path):
    out = tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", KILLED_RUN, *corpus[0], *corpus[1], out])
    assert killed.returncode == -signal.SIGKILL and not contents(out)
    with pytest.raises(BeseError, match="unfinished"):
        open_dataset(out)
    assert prepare(tok, *corpus, out, shard_tokens=9000).outcome == "resumed"
    prepare(tok, *corpus, tmp_path / "whole", shard_tokens=9000)
    assert contents(out) == contents(tmp_path / "whole") and not (out / ".unfinished").exists()


def interrupt(monkeypatch, owner, name, calls, error=KeyboardInterrupt):
    """Make a function raise once, after some calls."""
    real, left = getattr(owner, name), iter(range(calls, -(10**6), -1))

    def failing(*arguments, **options):
        if next(left) == 0:
            raise error
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("options", OPTIONS)
def test_a_run_resumes_from_an_interruption_at_any_rename(tok, corpus, tmp_path, options):
    options = options | {"shard_tokens": 15_000}
    prepare(tok, *corpus, tmp_path / "whole", **options)
    for calls in range(100):
        out = tmp_path / str(calls)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("bese.data.encode.BATCH_CHARACTERS", 20_000)
            interrupt(patch, Path, "replace", calls)
            try:
                prepare(tok, *corpus, out, **options)
                break
            except KeyboardInterrupt:
                assert not (out / "manifest.json").exists()
        prepare(tok, *corpus, out, **options)
        assert contents(out) == contents(tmp_path / "whole")
    assert 10 < calls < 99


@pytest.mark.parametrize("change", ["input", "settings", "shard", "checkpoint"])
def test_stale_work_is_not_resumed(tok, corpus, tmp_path, monkeypatch, small_batches, change):
    out, options = tmp_path / "out", {"shard_tokens": 9000}
    interrupt(monkeypatch, Workspace, "save", 15)
    with pytest.raises(KeyboardInterrupt):
        prepare(tok, *corpus, out, **options)
    if change == "input":
        write(corpus[0][0], jsonl(TRAIN[1:]))
    elif change == "settings":
        options["shard_tokens"] = 8000
    else:
        name = "checkpoint.json" if change == "checkpoint" else "fineweb_train_000000.bin"
        os.truncate(out / ".unfinished" / name, 30)
    assert prepare(tok, *corpus, out, **options).outcome == "made"
    prepare(tok, *corpus, tmp_path / "whole", **options)
    assert contents(out) == contents(tmp_path / "whole")


def test_a_full_disk_loses_neither_old_data_nor_new_work(tok, corpus, tmp_path, small_batches):
    import resource

    out = tmp_path / "out"
    prepare(tok, *corpus, out, train_tokens=2000)
    before, limits = contents(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_001, limits[1]))
    try:
        with pytest.raises(BeseError, match=f"cannot write {out}: File too large. Make room"):
            prepare(tok, *corpus, out, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(out) == before and open_dataset(out).train[0].count <= 2000
    assert prepare(tok, *corpus, out, overwrite=True).outcome == "resumed"
    assert texts_of(out, "train", tok) == TRAIN


def test_a_disk_that_fills_at_the_last_moment(tok, corpus, tmp_path, monkeypatch):
    interrupt(monkeypatch, os, "fsync", 1, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(BeseError, match="No space left on device"):
        prepare(tok, *corpus, tmp_path / "out")
    assert not contents(tmp_path / "out")
    assert prepare(tok, *corpus, tmp_path / "out").outcome == "resumed"
    assert texts_of(tmp_path / "out", "train", tok) == TRAIN


def test_a_finished_folder_is_replaced_only_on_request(tok, pieces, corpus, tmp_path):
    out = tmp_path / "out"
    write(out / "notes.md", "mine")
    prepare(tok, *corpus, out, shard_tokens=5000)
    before = contents(out)
    assert prepare(tok, *corpus, out, shard_tokens=5000).outcome == "unchanged"
    with pytest.raises(BeseError, match=r"already holds manifest\.json.*--overwrite"):
        prepare(pieces, *corpus, out)
    with pytest.raises(BeseError, match="line 2"):
        prepare(tok, [write(tmp_path / "bad.jsonl", '"a"\n{')], corpus[1], out, overwrite=True)
    assert contents(out) == before and not (out / ".unfinished").exists()
    prepare(pieces, *corpus, out, overwrite=True)
    assert len(contents(out)) == 5 and (out / "notes.md").read_text() == "mine"


def test_two_runs_cannot_share_a_folder(tok, corpus, tmp_path):
    lock = write(tmp_path / "out" / ".unfinished" / "lock", "")
    with FileLock(lock), pytest.raises(BeseError, match="another run is writing"):
        prepare(tok, *corpus, tmp_path / "out")


def test_output_inside_the_input_folder_is_no_input(tok, corpus, tmp_path):
    write(tmp_path / "in" / "a.jsonl", jsonl(TRAIN))
    arguments = (tok, [tmp_path / "in"], corpus[1], tmp_path / "in" / "shards")
    assert [prepare(*arguments).outcome for _ in range(2)] == ["made", "unchanged"]


def test_filter_and_order_touch_training_only(tok, tmp_path):
    words = [f"w{n}" for n in range(50)]
    good = [" ".join(words), " ".join(words[:25] * 4), *TRAIN]
    poor = [" ".join(words[:49]), " ".join(words[:24] * 5)]
    val = [VAL[0], "short", "a " * 99, ""]
    inputs = ([write(tmp_path / f"{len(t)}.jsonl", jsonl(t))] for t in (poor + good, val))
    options = {"quality_filter": True, "easy_to_hard": True, "shard_tokens": 3001}
    assert prepare(tok, *inputs, tmp_path / "out", **options).low_quality == 2
    order = sorted(good, key=lambda text: np.float32(Wording(text).difficulty()))
    assert texts_of(tmp_path / "out", "train", tok) == order != good
    assert texts_of(tmp_path / "out", "val", tok) == val
    easy, hard = map(Wording, ["I see it. I see it go.", "Notwithstanding prior commitments"])
    assert 0 == Wording("").difficulty() < easy.difficulty() < hard.difficulty() < 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no documents"),
        ("--train empty.txt --val val.jsonl", "no documents are left to train on"),
        ("--train train.jsonl --val empty.txt", "no documents with any text for validation"),
        ("--train val.jsonl --val val.jsonl", "The leak check found 10 in validation"),
        ("--train empty.txt", "no documents with any text for validation"),
        ("--train one.txt --val val.jsonl --quality-filter", "failed the quality filter"),
        ("--train train.jsonl --field body", "train.jsonl, line 1: no field 'body'"),
        ("--train train.jsonl cut.jsonl.gz --val val.jsonl", "cut.jsonl.gz: the compressed data"),
        ("--train train.jsonl photo.jpg --val val.jsonl", "photo.jpg, line 1: this is a binary"),
        ("--train train.jsonl missing.txt", "missing.txt: no such file"),
        ("--train - --val -", "can be read only once"),
        ("--train train.jsonl --val-share 1", "--val-share is 1.0"),
        ("--train train.jsonl --val-share nan", "--val-share is nan"),
        ("--train train.jsonl --val val.jsonl --val-share 0.1", "Give one"),
        ("--train train.jsonl --workers 0", "--workers is 0"),
        ("--train train.jsonl --normalize nfc", "Choose none or challenge"),
        ("--train train.jsonl --train-tokens 5", "longer than --train-tokens"),
        ("--train train.jsonl --shard-tokens 3B", "--shard-tokens is 3000000000"),
        ("--train train.jsonl --out one.txt", "one.txt is a file"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(
    corpus, tmp_path, monkeypatch, small_batches, arguments, message
):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "empty.txt", "")
    write(tmp_path / "one.txt", "A few words.")
    write(tmp_path / "cut.jsonl.gz", gzip.compress(jsonl(TRAIN))[:-100])
    write(tmp_path / "photo.jpg", b"\xff\xd8\xff\xe0\0\x10JFIF\0\1")
    status, text = run_bese("prepare", "--out", "new/out", *arguments.split()).merged()
    assert status == 1 and message in text and text.count("\n") == 1
    assert not (tmp_path / "new").exists()
