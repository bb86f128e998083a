import gzip
import hashlib
import io
import json
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bese.data.dataset import open_dataset
from bese.data.prepare import LONG, HoldOut, prepare
from tests.bese.data.support import contents, jsonl, prose, texts_of, tokens_of, write
from tests.commands import run_bese

TRAIN, VAL = prose(120, seed=1), prose(10, seed=2)
BOOK = "\n".join(prose(2000, seed=3, words=6)) + "\n"
NOTE = "\n".join(prose(3, seed=4))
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


def test_output_inside_the_input_folder_is_no_input(tok, corpus, tmp_path):
    write(tmp_path / "in" / "a.jsonl", jsonl(TRAIN))
    arguments = (tok, [tmp_path / "in"], corpus[1], tmp_path / "in" / "shards")
    assert [prepare(*arguments).outcome for _ in range(2)] == ["made", "unchanged"]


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


# Holding out validation text where none is named


@pytest.fixture
def split(tok, tmp_path):
    def run(texts, *flags):
        files = [write(tmp_path / f"{n:03}.txt", text) for n, text in enumerate(texts)]
        run_bese("prepare", "--train", *files, "--out", tmp_path / "out", *flags).ok()
        return (texts_of(tmp_path / "out", name, tok) for name in ("train", "val"))

    return run


def size(texts):
    return len("".join(texts).encode())


@pytest.mark.parametrize("texts", [[BOOK], [BOOK, NOTE], [NOTE, BOOK], [NOTE[:500], BOOK]])
def test_the_last_lines_of_a_book_are_held_out_and_a_note_is_trained_on(split, texts):
    train, (val,) = split(texts)
    assert size([val]) / size(texts) == pytest.approx(0.01, rel=0.05)
    assert train == [text.removesuffix(val) for text in texts] != texts
    assert BOOK.endswith("\n" + val)


@pytest.mark.parametrize(("gap", "ending"), [(" ", " "), ("", ""), ("\r\n", "\r\n")])
def test_without_a_line_s_end_the_cut_follows_a_word_or_a_character(split, gap, ending):
    letters = random.Random(0).choices([chr(0x4E00 + n) for n in range(500)], k=20_000)
    text = gap.join(letters) + "\n\n"
    (train,), (val,) = split([text], "--val-share", 0.1)
    assert train + val == text and train.endswith(ending)
    assert len(val) / len(text) == pytest.approx(0.1, rel=0.01)


def test_a_few_short_rows_stay_whole(split):
    rows = prose(30, words=10)
    train, val = split(rows)
    assert len(val) == 1 and sorted(train + val) == sorted(rows)


@pytest.mark.parametrize("piped", [False, True])
def test_many_documents_give_whole_ones_from_all_over(tok, tmp_path, monkeypatch, piped):
    texts = [text * (20 if n % 10 == 0 else 1) for n, text in enumerate(prose(1000, words=5))]
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(jsonl(texts))))
    source = "-" if piped else write(tmp_path / "all.jsonl", jsonl(texts))
    prepare(tok, [source], [], tmp_path / "out", val_share=0.1)
    val = texts_of(tmp_path / "out", "val", tok)
    assert texts_of(tmp_path / "out", "train", tok) == [text for text in texts if text not in val]
    assert size(val) / size(texts) == pytest.approx(0.1, rel=0.1)
    assert {texts.index(text) // 200 for text in val} == {0, 1, 2, 3, 4}


@given(
    st.lists(st.integers(0, 30) | st.integers(0, 30_000), max_size=60),
    st.integers(20 * LONG, 100 * LONG),
    st.sampled_from([0.01, 0.1, 0.5]),
    st.randoms(),
)
def test_any_sizes_give_about_the_share_and_lose_nothing(sizes, one_long, share, chance):
    texts = [b"x" * count for count in chance.sample([*sizes, one_long], len(sizes) + 1)]
    hold_out = HoldOut(map(len, texts), share)
    parts = [[part or b"" for part in hold_out.split(*each)] for each in enumerate(texts)]
    assert [kept + held for kept, held in parts] == texts
    assert sum(all(pair) for pair in parts) <= 1
    assert sum(len(held) for _, held in parts) / sum(map(len, texts)) == pytest.approx(share, 0.26)


@pytest.mark.parametrize("titles, bodies", [(1, 7), (12, 7), (1, 2)])
def test_a_title_among_short_documents_is_not_all_the_validation_text(titles, bodies):
    texts = [b"t" * 20] * titles + [b"x" * 600] * bodies
    hold_out = HoldOut(map(len, texts), 0.1)
    held = [hold_out.split(*each)[1] or b"" for each in enumerate(texts)]
    assert 600 <= sum(map(len, held)) <= 620
