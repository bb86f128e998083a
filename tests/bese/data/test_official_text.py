"""Only the challenge's text, as far as we know it, is the official validation set."""

import pytest

import bese
from bese import BeseError
from bese.data import tally
from bese.data.dataset import confirm_dataset, open_dataset, open_shards
from bese.data.documents import read_documents
from bese.data.official import OFFICIAL_VAL_BYTES, OFFICIAL_VAL_DOCUMENTS
from bese.data.prepare import prepare
from bese.data.reading.records import note
from tests.bese.data.support import forge_manifest, jsonl, official_text, prose, write

TEXTS = [text.replace("é", "e")[:300].strip().ljust(300, "x") for text in prose(20)]
OTHERS = {
    "filler": ["a" * 300] * 20,
    "one letter changed": [*TEXTS[:2], TEXTS[2].replace("N", "n"), *TEXTS[3:]],
    "another order": TEXTS[::-1],
    "filler after the known": TEXTS[:3] + [f"{n:a<300}" for n in range(17)],
    "the known again": (TEXTS[:3] * 7)[:20],
    "a byte more": [*TEXTS[:-1], TEXTS[-1] + "x"],
    "a document more": [*TEXTS, ""],
}


@pytest.fixture
def make(tmp_path, monkeypatch):
    official_text(monkeypatch, TEXTS)

    def make(tokenizer, texts, normalization="challenge"):
        source = write(tmp_path / "val.jsonl", jsonl(texts))
        prepare(tokenizer, [], [source], tmp_path / "out", normalization=normalization)
        return tmp_path / "out"

    return make


def verdicts(folder):
    """The packed script's, and our commands'."""
    alone = open_shards(folder, None, need_train=False)
    return alone.official, open_dataset(folder, need_train=False).official


@pytest.mark.parametrize("name", ["bese288", "bese-words1024", "bese288-lossy"])
def test_the_text_passes_with_any_tokenizer(make, name):
    assert verdicts(make(bese.load(name), TEXTS)) == (True, True)


def test_it_must_have_had_the_challenges_normalisation(make, tok):
    assert verdicts(make(tok, TEXTS, "none")) == (False, False)


@pytest.mark.parametrize("name", [None, *OTHERS])
def test_no_other_text_passes_with_or_without_a_manifest(make, pieces, name):
    folder = make(pieces, OTHERS.get(name, TEXTS))
    assert verdicts(folder) == (not name, not name)
    (folder / "manifest.json").unlink()
    assert verdicts(folder) == (not name, not name)


def test_preparing_says_when_only_the_counts_match(make, tok, caplog):
    note.cache_clear()
    make(tok, OTHERS["filler"])
    assert "has the challenge's counts, but does not pass as its text" in caplog.text


def test_the_official_tokenizer_must_give_the_published_tokens(make, pieces, monkeypatch):
    data = open_dataset(make(pieces, TEXTS), need_train=False)
    monkeypatch.setattr("bese.data.dataset.OFFICIAL_MODEL_DIGEST", data.tokenizer_sha256)
    assert not data.official
    monkeypatch.setattr("bese.data.dataset.OFFICIAL_VAL_TOKENS", data.val_tokens)
    assert data.official


def test_a_folder_from_before_the_test_is_decoded(make, tok):
    forge_manifest(folder := make(tok, TEXTS), official=None)
    assert verdicts(folder) == (False, True)


def test_a_manifest_cannot_make_filler_official(make, tok):
    forge_manifest(folder := make(tok, OTHERS["filler"]), official=True)
    assert not open_dataset(folder, need_train=False).official


def test_a_manifest_cannot_add_bytes(make, tok):
    forge_manifest(folder := make(tok, ["a"] * 20), official=True, bytes=6000)
    with pytest.raises(BeseError, match="they have 20 bytes in 20 documents"):
        open_dataset(folder, need_train=False)
    forge_manifest(folder, bytes=21)
    with pytest.raises(BeseError, match="they have 20 bytes"):
        confirm_dataset(open_dataset(folder, need_train=False), always=True)


def facts_of(texts):
    counted = tally.TextTally()
    for text in texts:
        counted.add(text)
    return counted.facts()


def filled_up(start):
    left = OFFICIAL_VAL_DOCUMENTS - len(start)
    size, longer = divmod(OFFICIAL_VAL_BYTES - sum(map(len, start)), left)
    yield from start
    yield from (b"a" * (size + (index < longer)) for index in range(left))


@pytest.mark.slow
@pytest.mark.parametrize("true_start", [False, True])
def test_filler_with_the_published_counts_is_not_official(request, true_start):
    start = true_start and read_documents([request.getfixturevalue("shared") / "web/val.jsonl.gz"])
    facts = facts_of(filled_up([text.encode() for text in start or ()]))
    assert tally.has_official_counts(facts["documents"], facts["bytes"]) and "official" not in facts


def test_the_true_start_and_real_web_text_pass_but_for_the_counts(shared, monkeypatch):
    files = [shared / "web/val.jsonl.gz", shared / "web/train.jsonl.gz"]
    texts = [text.encode() for text in read_documents(files)][:1000]
    assert "official" not in facts_of(texts)
    monkeypatch.setattr(tally, "has_official_counts", lambda *counts: True)
    assert facts_of(texts)["official"]
