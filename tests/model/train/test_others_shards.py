"""Training on shards that another program wrote, or that pass for the challenge's."""

import json

import pytest
import tokenizers

import bese
from bese.data.prepare import prepare
from tests.bese.data.support import (
    byte_level_file,
    jsonl,
    official_text,
    prose,
    tokens_of,
    write,
    write_gpt2_shards,
)
from tests.commands import bese_lm
from tests.model.support import sets, start, without_our_packages

pytestmark = pytest.mark.slow


def train(config, data, out, *flags):
    bese_lm("train", "--config", config, "--data", data, "--out", out, *flags).ok()
    return json.loads((out / "result.json").read_text())


def test_gpt2_shards_train_and_the_script_alone_reads_them(corpus, tmp_path):
    file = byte_level_file(tmp_path / "tokenizer.json", prose(30))
    shards, run = tmp_path / "shards", tmp_path / "run"
    write_gpt2_shards(shards, file, prose(9), 300)
    flags = sets(f"data.tokenizer={file}", "export.max_model_bytes=50000")
    result = train(corpus / "tiny.toml", shards, run, *flags)
    assert (result["val_tokens"], result["lossless"]) == (299, True)
    alone = without_our_packages(tmp_path / "bare") | {"TOKENIZER_PATH": str(file)}
    script = start(run / "train_gpt.py", "--score", run / "model.bin", "--data", shards, env=alone)
    assert f"val_bpb:{result['val_bpb']:.8f}" in script.communicate()[0]


def test_the_reported_gpt2_shards_train(faults, gpt2_file, tmp_path):
    shards, flags = faults / "gpt2-shards/shards", sets(f"data.tokenizer={gpt2_file}")
    result = train(faults / "tiny.toml", shards, tmp_path / "run", *flags)
    ids = tokens_of(shards, "val").tolist()
    text = tokenizers.Tokenizer.from_file(str(gpt2_file)).decode(ids)
    assert (result["val_bytes"], result["lossless"]) == (len(text.encode()), True)


@pytest.mark.parametrize("official", [True, False])
def test_the_log_says_how_far_the_text_is_known(corpus, tmp_path, monkeypatch, official):
    official_text(monkeypatch, texts := prose(4, words=20))
    val = write(tmp_path / "val.jsonl", jsonl(texts if official else texts[::-1]))
    inputs = [corpus / "train.jsonl"], [val], tmp_path / "shards"
    prepare(bese.load("bese288"), *inputs, normalization="challenge")
    result = train(corpus / "tiny.toml", tmp_path / "shards", tmp_path / "run")
    log = (tmp_path / "run/train.log").read_text()
    assert result["official_validation"] == official and f"official_validation:{official}" in log
    assert ("the rest, only by counts" if official else "not passed as the official text") in log
