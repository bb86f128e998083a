import base64
import hashlib
import random
import uuid
from collections import Counter

import pytest

from bese.alphabets.code_words import looks_random, parts
from bese.cute.ranking import count_words, load_baseline, rank_words


def test_identifiers_and_operators_are_counted_whole():
    batches = [[b"a.get_x(get_x) ==", b"= x2 2x"], ["naïve ... x2->".encode()]]
    assert count_words(batches, 2) == {"get_x": 2, "x2": 2, "==": 1, "...": 1, "->": 1}


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("getHTTPResponse", ["get", "HTTP", "Response"]),
        ("__read_line__", ["read", "line"]),
        ("MAX_INT32_SIZE", ["MAX", "INT32", "SIZE"]),
        ("Uint8Array", ["Uint8", "Array"]),
        ("plain", []),
        ("===", []),
    ],
)
def test_parts(word, expected):
    assert parts(word) == expected


def test_words_rank_by_frequency_times_tokens_saved():
    costs = {"cheap": 1, "dear": 5, "usual": 2, "inner": 3, "a_inner": 1, "much_too_long": 1}
    counts = Counter(cheap=900, dear=10, usual=50, a_inner=100, once=1)

    def ranked(weight, longest=50):
        return rank_words(counts, costs.__getitem__, weight, longest)

    assert ranked(0.3) == ["inner", "usual", "dear"]  # 60, 50 and 40 tokens
    assert ranked(0.22) == ["usual", "inner", "dear"]
    assert ranked(0) == ["usual", "dear"]
    assert ranked(0.3, longest=4) == ["dear"]


def test_hashes_uuids_and_base64_are_left_out_with_their_parts():
    chance = random.Random(0)
    texts = []
    for _ in range(300):
        data = chance.randbytes(24)
        texts += [hashlib.sha1(data).hexdigest(), "0x" + data.hex().upper(), f"id_{data.hex()}"]
        texts += [str(uuid.UUID(bytes=data[:16])), base64.b64encode(data, b"ab").decode()]
    counts = count_words([[text.encode() for text in texts] * 9], 1)
    left = rank_words(counts, len, 0.3, 50)
    assert len(counts) > 1000
    assert all(len(word) == 4 and set(word) <= set("abcdef") for word in left)  # such as `face`


@pytest.mark.parametrize(
    "word",
    ["getElementById", "Uint8Array", "sha256", "toBeCloseTo", "f32", "default", "TLS_AES_128_GCM"],
)
def test_ordinary_names_do_not_look_random(word):
    assert not looks_random(word)


def test_the_baselines(cl100k):
    name, cost = load_baseline(None)
    assert (name, cost("return"), cost("__init__")) == ("cl100k", 1, 3)
    assert load_baseline("none")[1]("return") == 6
