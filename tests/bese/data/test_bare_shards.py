"""Shards that another program wrote: with case markers, case-folded, or of a GPT-2-style BPE."""

import json
import re

import numpy as np
import pytest

import bese
from bese import BeseError
from bese.data.dataset import open_dataset
from tests.bese.data.support import (
    byte_level_file,
    prose,
    sentencepiece_model,
    write,
    write_gpt2_shards,
    write_shard,
)

TEXTS = [f"Mara of NASA and McKay said: {text}" for text in prose(6, seed=3, words=8)]


def opened(folder, tokenizer, texts):
    tokenizer.save(folder / "m.model")
    write_shard(folder / "fineweb_val_000000.bin", tokenizer.encode_stream(texts))
    return open_dataset(folder, need_train=False)


def marked(text, form=r"\1{}\2"):
    return re.sub("( ?)([A-Z])", form.format("\ue001"), text).lower()


@pytest.mark.parametrize(
    "model",
    [{}, {"user_defined_symbols": ["\ue001"]}, {"sentences": [*map(marked, TEXTS)]}],
    ids=["fallback bytes", "a piece of its own", "learned pieces"],
)
@pytest.mark.parametrize("form", [r"\1{}\2", r"{}\1\2"])
def test_case_markers_are_refused_however_they_are_spelt(tmp_path, model, form):
    tokenizer, texts = bese.loads(sentencepiece_model(**model)), [marked(t, form) for t in TEXTS]
    for some in (texts, texts[:1] + TEXTS):
        with pytest.raises(BeseError, match="has case markers"):
            opened(tmp_path, tokenizer, some)


def test_icons_in_web_text_are_no_case_markers(pieces, tmp_path):
    texts = [f"\ue001 share \ue002print {TEXTS[0]}", "\ue001 menu", *prose(30)]
    data = opened(tmp_path, pieces, texts)
    assert data.lossless and data.val_bytes == len("".join(texts).encode())


@pytest.mark.parametrize(
    ("model_is_folded", "texts", "lossless"),
    [
        (True, ["mara of nasa"], False),
        (True, TEXTS, True),  # it spells the capitals in bytes
        (False, ["mara of nasa"], True),
        (False, [text.lower() for text in TEXTS], False),
        (False, [*(text.lower() for text in TEXTS), "But One"], False),
        (False, [*TEXTS, TEXTS[0].lower() * 3], True),
        (False, ["мара из наса " * 30], False),
        (True, ["日本" * 100], True),
    ],
)
def test_case_folded_text_is_lossy(pieces, tmp_path, model_is_folded, texts, lossless):
    if model_is_folded:
        pieces = bese.loads(sentencepiece_model([text.lower() for text in prose(30)]))
    data = opened(tmp_path, pieces, texts)
    assert data.lossless == lossless == ("case-folded" not in data.source)


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return byte_level_file(tmp_path_factory.mktemp("bpe") / "tokenizer.json", prose(30))


def test_gpt2_shards_open_with_their_tokenizer_json(byte_level, tmp_path):
    texts = [f"{text}\n\n 日本" for text in prose(9)]
    tokenizer = write_gpt2_shards(tmp_path, byte_level, texts, 500)
    data = open_dataset(tmp_path, byte_level)
    assert (data.tokenizer, data.kind) == (tokenizer.to_bytes(), "gpt2")
    assert (data.bos_id, data.lossless, data.normalization) == (tokenizer.bos_id, True, "none")
    assert np.array_equal(data.token_bytes, tokenizer.token_bytes)
    text = tokenizer.decode_bytes(data.val[0].tokens())
    assert "".join(texts).encode().startswith(text) and data.val_bytes == len(text)
    with pytest.raises(BeseError, match=r"TOKENIZER_PATH .* tokenizer\.json"):
        open_dataset(tmp_path)
    write(tmp_path / "tokenizer.json", byte_level.read_bytes())
    assert open_dataset(tmp_path).fingerprint == data.fingerprint


def test_gpt2_shards_of_another_tokenizer_are_refused(byte_level, tmp_path):
    write_gpt2_shards(tmp_path, byte_level, prose(9), 500)
    with pytest.raises(BeseError, match="made by another tokenizer"):
        open_dataset(tmp_path, byte_level_file(tmp_path / "other.json", prose(30, seed=9)))


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": {"type": "Lowercase"}},
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}},
        {"pre_tokenizer": None},
        {"added_tokens": [{"content": "<pad>", "id": 10**12}]},
        {"model": {"vocab": {}, "merges": []}},
    ],
)
def test_a_tokenizer_json_that_may_alter_text_is_refused(byte_level, tmp_path, change):
    write_gpt2_shards(tmp_path, byte_level, prose(9), 500)
    write(tmp_path / "tokenizer.json", json.dumps(json.loads(byte_level.read_bytes()) | change))
    with pytest.raises(BeseError, match="or a plain GPT-2-style"):
        open_dataset(tmp_path)


def test_the_reported_shards(faults):
    with pytest.raises(BeseError, match="has case markers"):
        open_dataset(faults / "caseops-byte-fallback/shards")
    assert not open_dataset(faults / "casefold-lossless/shards").lossless
