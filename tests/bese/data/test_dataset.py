import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bese
from bese import BeseError
from bese.data import survey
from bese.data.dataset import open_dataset
from bese.data.prepare import prepare
from tests.bese.data.support import prose, sentencepiece_model, tokens_of, write, write_shard
from tests.commands import run_bese

VAL, TRAIN = "fineweb_val_000000.bin", "fineweb_train_000001.bin"


@pytest.fixture
def prepared(tok, corpus, tmp_path):
    prepare(tok, *corpus, tmp_path / "out", shard_tokens=20_000)
    return tmp_path / "out"


@pytest.fixture
def bare(pieces, corpus, tmp_path):
    """Shards and their model in the challenge's layout."""
    folder = tmp_path / "data" / "datasets" / "fineweb10B_sp400"
    prepare(pieces, *corpus, folder, shard_tokens=10_000)
    for name in ("manifest.json", "tokenizer.model", ".request"):
        (folder / name).unlink()
    write(tmp_path / "data" / "tokenizers" / "fineweb_400_bpe.model", pieces.to_bytes())
    write(tmp_path / "data" / "tokenizers" / "fineweb_8192_bpe.model", b"another")
    return folder


def open_and_verify(folder, tokenizer_path=None):
    for shard in open_dataset(folder, tokenizer_path).train:
        shard.verify()


def rewrite(path, change):
    write_shard(path, change(np.fromfile(path, "<u2", offset=1024)))


def test_a_prepared_folder_opens_the_same_anywhere(prepared, tok, tmp_path):
    dataset = open_dataset(prepared)
    assert (dataset.tokenizer, dataset.kind, dataset.vocab_size) == (tok.to_bytes(), "bese", 288)
    assert dataset.token_bytes[dataset.val[0].tokens()].sum() == dataset.val_bytes
    assert not dataset.train[0].tokens().flags.writeable
    assert open_dataset(prepared.rename(tmp_path / "moved")).fingerprint == dataset.fingerprint


def test_a_version_1_folder_still_opens():
    dataset = open_dataset(Path(__file__).with_name("version1"))
    dataset.train[0].verify()
    assert bese.loads(dataset.tokenizer).decode(dataset.val[0].tokens()) == "a b cé日🙂"
    assert (dataset.val_bytes, dataset.val_documents, dataset.lossless) == (14, 2, True)


def test_a_named_tokenizer_must_be_the_manifests(prepared, tok, tmp_path):
    spaced = json.dumps(json.loads(tok.to_bytes()), indent=4)
    assert open_dataset(prepared, write(tmp_path / "same.json", spaced)).vocab_size == 288
    other = write(tmp_path / "other.json", bese.load("bese288-lossy").to_bytes())
    with pytest.raises(BeseError, match=r"another tokenizer than .*other\.json"):
        open_dataset(prepared, other)


def test_a_tokenizer_file_of_another_format_is_recognised(shared, corpus, tmp_path):
    published = shared / "published/tokenizer.json"
    _, report = run_bese(
        "prepare", "--tokenizer", published, "--train", *corpus[0], "--out", tmp_path
    ).merged()
    assert "lossy" in report and not open_dataset(tmp_path, published).lossless


def edit_manifest(folder, old, new):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(f / TRAIN, 5000), f"{TRAIN} is cut"),
        (lambda f: os.truncate(f / VAL, 0), f"{VAL} has no version 1 shard header"),
        (lambda f: rewrite(f / VAL, lambda t: t[:-1]), f"{VAL} was altered: it has"),
        (lambda f: rewrite(f / VAL, np.flip), f"{VAL} was altered: its checksum"),
        (lambda f: rewrite(f / TRAIN, np.flip), f"{TRAIN} was altered: its checksum"),
        (lambda f: (f / TRAIN).unlink(), f"{TRAIN} is missing"),
        (lambda f: shutil.copy(f / VAL, f / "fineweb_train_000009.bin"), "not in the manifest"),
        (lambda f: edit_manifest(f, '"bytes": ', '"bytes": 1'), "damaged or was edited"),
        (lambda f: os.truncate(f / "manifest.json", 99), "damaged or was edited"),
        (lambda f: edit_manifest(f, '"version": 1', '"version": 2'), "version 2. Upgrade"),
        (lambda f: (f / "manifest.json").unlink(), "has no manifest.json"),
        (shutil.rmtree, "is not a folder with fineweb_val"),
    ],
)
def test_a_damaged_folder_is_refused(prepared, damage, message):
    damage(prepared)
    with pytest.raises(BeseError, match=message):
        open_and_verify(prepared)


def test_official_shards_open_with_the_model_found_beside_them(bare, pieces):
    write(bare / "fineweb_val_bytes_000000.bin", b"not tokens")
    write(bare / "manifest.json", '{"version": "10B"}')
    dataset = open_dataset(bare)
    assert dataset.tokenizer == pieces.to_bytes() and len(dataset.val) == 1
    assert dataset.val_bytes == len("".join(prose(10, seed=2)).encode())
    assert np.array_equal(dataset.token_bytes, pieces.token_bytes)
    assert sum(shard.count for shard in dataset.train) == len(tokens_of(bare, "train"))


def test_a_document_may_straddle_validation_shards(bare):
    whole, tokens = open_dataset(bare), tokens_of(bare, "val")
    for index, part in enumerate(np.split(tokens, [1001, len(tokens) - 2])):
        write_shard(bare / f"fineweb_val_{index:06d}.bin", part)
    assert open_dataset(bare).val_text_id == whole.val_text_id
    (bare / "fineweb_val_000001.bin").unlink()
    with pytest.raises(BeseError, match=r"val_000001\.bin is missing"):
        open_dataset(bare)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (VAL, lambda t: t[t != 1], "has no BOS"),
        (TRAIN, lambda t: t[t != 1], "has no BOS"),
        (VAL, lambda t: t[1:], "does not start with BOS"),
        (TRAIN, lambda t: np.append(t, 400), "holds id 400"),
        (VAL, lambda t: np.append(t, 3), "holds unknown tokens"),
    ],
)
def test_unsound_official_shards_are_refused(bare, name, change, message):
    rewrite(bare / name, change)
    with pytest.raises(BeseError, match=f"{name} {message}"):
        open_and_verify(bare)


def test_official_shards_of_another_model_of_the_same_size_are_refused(bare, tmp_path):
    other = bese.loads(sentencepiece_model(prose(30, seed=9)))
    assert other.vocab_size == 400
    with pytest.raises(BeseError, match="made by another tokenizer"):
        open_dataset(bare, write(tmp_path / "other.model", other.to_bytes()))
    write_shard(bare / TRAIN, other.encode_stream(prose(20)))
    with pytest.raises(BeseError, match=f"{TRAIN} was made by another tokenizer"):
        open_dataset(bare)


@pytest.mark.parametrize("content", [b"", b'{"merges": []}'])
def test_without_a_manifest_not_any_tokenizer_will_do(bare, tmp_path, content):
    with pytest.raises(BeseError, match="is not a SentencePiece"):
        open_dataset(bare, write(tmp_path / "t.model", content))


def test_validation_is_held_to_the_challenges_own_manifest(bare):
    tokens = tokens_of(bare, "val")
    listing = [
        {"name": "another", "stats": {"tokens_val": 10**9}},
        {"name": bare.name, "stats": {"tokens_val": len(tokens)}},
    ]
    manifest = write(bare.parents[1] / "manifest.json", json.dumps({"datasets": listing}))
    assert open_dataset(bare).val_documents == 10
    write_shard(bare / VAL, tokens[: np.flatnonzero(tokens == 1)[-1]])
    with pytest.raises(BeseError, match=f"{VAL} was shortened.*short of the {len(tokens):,}"):
        open_dataset(bare)
    for foreign in ("", "[1]", '{"datasets": ["a"]}', '{"datasets": null}'):
        write(manifest, foreign)
        assert open_dataset(bare).val_documents == 9


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_validation_that_ends_as_no_document_can_is_refused(bare, pieces, cut):
    write_shard(bare / VAL, pieces.encode_stream(["the ka", "the 日"])[:-cut])
    with pytest.raises(BeseError, match=f"{VAL} was shortened.*middle of a document"):
        open_dataset(bare)


@pytest.mark.parametrize(("cut", "shard_tokens"), [(1, 10_000), (1000, 10_000), (1, 10**8)])
def test_a_shortened_official_validation_set_is_refused(
    bare, pieces, monkeypatch, cut, shard_tokens
):
    for name, value in {
        "SHARD_TOKENS": shard_tokens,
        "VAL_DOCUMENTS": 10,
        "VAL_TOKENS": len(tokens_of(bare, "val")),
        "MODEL_DIGEST": hashlib.sha256(pieces.to_bytes()).hexdigest(),
        "OPENING_DIGEST": hashlib.sha256(prose(1, seed=2)[0].encode()).hexdigest(),
    }.items():
        monkeypatch.setattr(survey, f"OFFICIAL_{name}", value)
    open_dataset(bare)
    rewrite(bare / VAL, lambda tokens: tokens[:-cut])
    with pytest.raises(BeseError, match=f"{VAL} was shortened.*only part"):
        open_dataset(bare)


def test_part_of_the_real_validation_set_is_refused_beside_full_shards(shared, tmp_path):
    shutil.copy(shared / "challenge" / VAL, tmp_path)
    train = write_shard(tmp_path / TRAIN, tokens_of(tmp_path, "val"))
    model = shared / "challenge/fineweb_1024_bpe.model"
    assert hashlib.sha256(model.read_bytes()).hexdigest().startswith(survey.OFFICIAL_MODEL_DIGEST)
    sample = open_dataset(tmp_path, model)
    assert not sample.official and "only 200 of 50,000 validation documents" in sample.source
    with pytest.raises(BeseError, match="another tokenizer"):
        open_dataset(tmp_path, model.with_name("fineweb_8192_bpe.model"))
    with train.open("r+b") as file:
        file.write(np.array([20240520, 1, 10**8], "<i4").tobytes())
        file.truncate(1024 + 2 * 10**8)
    with pytest.raises(BeseError, match="shortened: 200 documents in 233,504 tokens"):
        open_dataset(tmp_path, model)


def test_opening_a_prepared_folder_needs_only_numpy(prepared):
    script = (
        "import sys; from bese.data.dataset import open_dataset; open_dataset(sys.argv[1]); "
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, prepared], text=True).split()
    assert not {"sentencepiece", "numba", "rich", "typer", "bese.tokenizers.contract"} & set(loaded)
