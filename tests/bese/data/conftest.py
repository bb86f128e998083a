import pytest

import bese
from tests.bese.data.support import jsonl, prose, sentencepiece_model, write


@pytest.fixture(scope="session")
def tok():
    return bese.load("bese288")


@pytest.fixture(scope="session")
def pieces():
    return bese.loads(sentencepiece_model())


@pytest.fixture
def corpus(tmp_path):
    """The inputs `train` and `val`."""
    train = write(tmp_path / "train.jsonl", jsonl(prose(120, seed=1)))
    return [train], [write(tmp_path / "val.jsonl", jsonl(prose(10, seed=2)))]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("bese.data.encode.BATCH_CHARACTERS", 3000)
