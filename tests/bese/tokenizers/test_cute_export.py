"""The exported folder, through transformers."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from tokenizers import Tokenizer

import bese
from bese import cute
from bese.cute.learning import learn
from bese.tokenizers.cute import SPECIALS, CuteTokenizer
from bese.tokenizers.cute_export import tokenizer_json
from tests.bese.cute import samples

pytestmark = pytest.mark.slow


def from_pretrained(folder):
    from transformers import AutoTokenizer  # it takes seconds, also where no test is selected

    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def auto(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    cute.export(tokenizer, folder)
    return from_pretrained(folder)


def assert_alike(auto, tokenizer, text):
    ids = auto(text)["input_ids"]
    assert ids == tokenizer.encode(text).tolist()
    assert auto.decode([1, *ids, 2], skip_special_tokens=True) == text


@given(text=samples.any_text)
def test_any_text_gets_our_ids_and_comes_back(auto, tokenizer, text):
    assert_alike(auto, tokenizer, text)


def test_hard_texts_and_real_code_get_our_ids_and_come_back(auto, tokenizer):
    real = [path.read_text() for path in Path(cute.__file__).parent.glob("*.py")]
    for text in [*samples.HARD_TEXTS, *samples.code(3), *real, "<|fim|>", *tokenizer.anchors[:300]]:
        assert_alike(auto, tokenizer, text)


@settings(max_examples=150)
@given(samples.narrow_anchors, samples.narrow_text)
def test_anchors_that_overlap_nest_and_touch_are_found_alike(anchors, text):
    text += "".join(anchors[:6]) + "_".join(anchors[-6:])
    merges = list(learn([text.encode()] * 2, anchors, cute.Config(vocab_size=300, min_merges=0)))
    ours = CuteTokenizer(SPECIALS, anchors, merges, False)
    exported = json.dumps(tokenizer_json(ours))
    assert Tokenizer.from_str(exported).encode(text).ids == ours.encode(text).tolist()
    assert bese.loads(exported.encode()).to_bytes() == ours.to_bytes()


def test_special_tokens_have_our_ids_and_pad_a_batch(auto, tokenizer):
    assert (auto.pad_token_id, auto.bos_token_id, auto.eos_token_id) == (0, 1, 2)
    assert sorted(auto.all_special_ids) == list(range(len(tokenizer.specials)))
    short, long = auto(["x", "x = f(1) + 77"], padding=True)["input_ids"]
    assert short == [*tokenizer.encode("x"), *[0] * (len(long) - 1)]


def test_what_transformers_saves_again_loads_in_both(auto, tokenizer, tmp_path):
    auto(["a", "b = c"], padding=True, truncation=True, max_length=9)
    auto.save_pretrained(tmp_path)
    assert bese.load(tmp_path).to_bytes() == tokenizer.to_bytes()
    assert_alike(from_pretrained(tmp_path), tokenizer, "f('<|endoftext|>')")


def test_an_export_that_was_changed_is_not_taken_for_ours(built):
    content = json.loads((built / "tokenizer.json").read_bytes())
    content["normalizer"]["normalizers"].insert(0, {"type": "Lowercase"})
    with pytest.raises(bese.BeseError, match="does not implement the normalizer"):
        bese.loads(json.dumps(content).encode())
