import lzma
import random
from contextlib import suppress

import numpy as np
import pytest

import bese
from bese.archive import pack_streams, pack_tokenizer, unpack_tokenizer
from bese.tokenizers.sentencepiece import learn_sentencepiece
from model.quant.archive import pack_array
from model.train.demo import demo_documents
from tests.model.support import ROOT

STORED = ROOT / "tests" / "bese"


@pytest.fixture(scope="module")
def pieces():
    return learn_sentencepiece([text.encode() for text in demo_documents()[0][:60]], 600).to_bytes()


def as_text(file):
    return pack_array(np.frombuffer(file, np.uint8), "text")


def packed_share(file):
    packed = pack_tokenizer(file)
    assert unpack_tokenizer(packed, len(file)) == file
    return len(packed) / len(as_text(file))


@pytest.mark.parametrize(
    "name",
    [
        "bese-words8192",
        "bese1024",
        STORED / "tokenizers/version1/cute.json",
    ],
    ids=lambda name: getattr(name, "stem", name),
)
def test_merges_come_back_from_fewer_bytes_than_text_takes(name):
    assert packed_share(bese.load(name).to_bytes()) < (0.8 if isinstance(name, str) else 1)


def test_a_renumbered_tokenizer_comes_back():
    assert packed_share(bese.load(STORED / "version1/gpt2.json").to_bytes()) <= 1


def test_frontiers_tokenizer_is_within_its_limit():
    assert len(pack_tokenizer(bese.load("bese-words8192").to_bytes())) <= 35_000


def test_sentencepiece_comes_back_from_fewer_bytes_than_text_takes(pieces):
    assert packed_share(pieces) < 0.7
    assert packed_share(pieces[: pieces.index(b"nmt_nfkc")]) < 0.8  # with no normaliser


@pytest.mark.parametrize(
    "file",
    [
        b"",
        b"\n",
        bytes(300),
        b'{"merges":[]}',
        b'{"merges":[[' + b"1,70000],[" * 99 + b"1,2]]}",
        b'{"merges":[[' + b"1,-2],[" * 99 + b"1,2]]}",
        b'{"merges":[[' + b"],[".join(b"%d, 0%d" % (n * n % 997, n) for n in range(999)) + b"]]}",
    ],
    ids=len,
)
def test_a_file_that_no_form_restores_is_stored_as_text(file):
    assert pack_tokenizer(file) == as_text(file)
    assert unpack_tokenizer(as_text(file), len(file)) == file


def test_an_altered_file_still_comes_back(pieces):
    rng = random.Random(0)
    for whole in (bese.load("bese288").to_bytes(), pieces[:9000]):
        for _ in range(25):
            file = bytearray(whole)
            file[rng.randrange(len(file))] = rng.choice(b"\0\n ,[]9\xff")
            assert unpack_tokenizer(pack_tokenizer(bytes(file)), len(file)) == file


def test_damaged_streams_give_the_stated_size_or_an_error():
    rng = random.Random(0)
    for _ in range(500):
        streams = [rng.randbytes(rng.choice([0, 1, 4, 4, 300])) for _ in range(rng.randrange(11))]
        size = rng.choice([-1, 0, 4, 40, 4000])
        with suppress(ValueError, lzma.LZMAError):
            assert len(unpack_tokenizer(pack_streams(streams)[: rng.randrange(900)], size)) == size
    with pytest.raises(ValueError, match="not whole"):
        unpack_tokenizer(pack_streams([bytes(10**6)] * 5), 100)
