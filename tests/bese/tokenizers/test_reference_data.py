"""Against the published BESE tokenizer, the challenge's shard, and real web text."""

import json

import numpy as np
import pytest

import bese
from bese.data.documents import read_documents


@pytest.fixture(scope="module")
def validation(shared):
    return list(read_documents([shared / "web" / "val.jsonl.gz"]))


def test_published_merges_give_the_published_ids(shared, validation):
    tokenizer = bese.load(shared / "published" / "tokenizer.json")
    vectors = json.loads((shared / "published" / "token_vectors.json").read_bytes())
    assert (tokenizer.kind, tokenizer.vocab_size) == ("bese-lossy", 288)
    for case in vectors["cases"]:
        assert tokenizer.encode(case["text"]).tolist() == case["ids"]
    assert sum(map(len, tokenizer.encode_batch(validation))) == vectors["val_tokens_without_bos"]


def test_the_default_tokenizer_restores_web_text_at_183_bytes_a_hundred_tokens(validation):
    tokenizer, text = bese.load("bese288"), "".join(validation).encode()
    ids = tokenizer.encode_stream(validation)
    assert tokenizer.decode_bytes(ids) == text
    assert tokenizer.token_bytes[ids].sum() == len(text)
    assert len(text) / len(ids) >= 1.83


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "size"),
    [
        ("bese288", "bese", 288),
        ("bese288-lossy", "bese-lossy", 288),
        ("bese1024", "bese", 1024),
        ("bese8192", "bese", 8192),
        ("bese-words1024", "bese-words", 1024),
        ("bese-words8192", "bese-words", 8192),
    ],
)
def test_shipped_tokenizers_are_what_the_training_text_gives(shared, name, kind, size):
    learned = bese.learn(read_documents([shared / "web" / "train.jsonl.gz"]), kind, size)
    assert learned.to_bytes() == bese.load(name).to_bytes()


def test_the_official_model_gives_the_official_shard(shared, validation):
    model = shared / "challenge" / "fineweb_1024_bpe.model"
    tokenizer = bese.load(model)
    shard = np.fromfile(shared / "challenge" / "fineweb_val_000000.bin", "<u2", offset=1024)
    assert np.array_equal(tokenizer.encode_stream(validation), shard)
    assert tokenizer.token_bytes[shard].sum() == len("".join(validation).encode())
    assert tokenizer.to_bytes() == model.read_bytes()
