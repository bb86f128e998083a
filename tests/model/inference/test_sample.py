"""Sampling: token healing, whole characters, streams, stop strings and batches."""

import json
import re
from collections import Counter
from copy import copy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import bese
import model
from bese import BeseError
from bese.data.documents import read_documents
from bese.tokenizers.decoders import byte_characters
from model.inference.sample import Draw
from model.nn.ngram import NgramTable
from tests.commands import bese_lm
from tests.model.eval.helpers import write_model
from tests.model.support import ADAPTING, CARRYING, ROOT, STORED, random_model

SHIPPED = ROOT / "logs" / "seed1337"
FIXED = {"eval.ttt_rank": 0, "eval.memory": 0, "eval.tilt": 0}
STORY = "It was late. The cats of NASA sleep in 北京, and the category grows."
KINDS = ["bese", "bese-words", "bese-lossy", "bytes", "classic", "sentencepiece", "cute", "gpt2"]


def loaded(folder, trained):
    return model.load(write_model(folder, trained))


def tokenizer_of(kind):
    if kind == "gpt2":
        merges = ["t h", "th e", "Ġ c", "Ġc a", "Ġca t", "Ġcat s", "Ġ T", "ĠT h", "ĠTh e"]
        names = ["<|endoftext|>", *byte_characters(), *(each.replace(" ", "") for each in merges)]
        vocab = {name: token for token, name in enumerate(names)}
        content = {
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        }
        return bese.loads(json.dumps(content).encode())
    if kind == "cute":
        return bese.load("cute")
    return bese.learn([STORY] * 9, kind, 70 if kind.startswith("bese") else 300)


@pytest.mark.parametrize("mode", [ADAPTING | {"eval.memory": 2}, CARRYING], ids=["fixed", "fitted"])
def test_nothing_learns_from_drawn_tokens(mode, tmp_path):
    lm = loaded(tmp_path, random_model(mode | {"eval.tilt": 0}))
    assert lm.generate("", 50) == model.load(tmp_path, FIXED).generate("", 50)


class Reciter:
    """In the place of a network: it knows some texts by heart, as the tokenizer spells them."""

    def __init__(self, tokenizer, shares):
        self.size = tokenizer.vocab_size
        self.texts = [(tokenizer.encode_stream([t]).tolist(), share) for t, share in shares.items()]

    def branch(self, rows):
        return self

    def log_probs(self, texts, hurry=False):
        return {row: self.after(ids) for row, ids in texts.items()}

    def after(self, ids):
        chances = np.full(self.size, 1e-13)
        for text, share in self.texts:
            if text[: len(ids)] == ids and len(text) > len(ids):
                chances[text[len(ids)]] += share
        return np.log(chances / chances.sum())


def reciting(monkeypatch, tokenizer, shares):
    """A loaded model, whose network is such a stand-in."""
    monkeypatch.setattr("model.inference.healing.FrozenModel", lambda *_: reciter)
    reciter, lm = Reciter(tokenizer, shares), copy(stored_model())
    lm.tokenizer = tokenizer
    return lm


@cache
def stored_model():
    return model.load(STORED / "sliding.bin")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_may_end_anywhere_in_a_text_that_the_model_knows(kind, monkeypatch):
    tokenizer = tokenizer_of(kind)
    write = reciting(monkeypatch, tokenizer, {STORY * 2: 1}).generate
    story = tokenizer.decode(tokenizer.encode(STORY * 2))
    for cut in range(1, len(STORY), 23 if kind == "cute" else 1):
        text, least = write(STORY[:cut], 2), len(write(STORY[:cut], 0).rstrip())
        assert story.startswith(text) and len(text) > least, cut


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bese-words", "sentencepiece"])
def test_continuations_come_as_often_as_their_texts(kind, monkeypatch):
    shares = {"and the cats sleep in": 0.6, "and the category grows": 0.2, "and the NASA": 0.2}
    lm = reciting(monkeypatch, tokenizer_of(kind), shares)
    for prompt, expected in ("and the ca", 0.75), ("and the ", 0.6):
        texts = lm.generate(prompt, 3, temperature=1, samples=200)
        counts = Counter(text.startswith("and the cats") for text in texts)
        assert counts[True] / 200 == pytest.approx(expected, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bese", "bese-words", "bytes", "sentencepiece"])
def test_samples_hold_only_whole_characters(kind, tmp_path):
    tokenizer = tokenizer_of(kind)
    trained = random_model({"model.vocab_size": tokenizer.vocab_size, "model.layers": 1})
    table = NgramTable.empty(tokenizer.vocab_size)
    lm = loaded(tmp_path, replace(trained, tokenizer=tokenizer.to_bytes(), ngrams=table))
    texts = lm.generate("北京", 15, temperature=3, samples=8)
    assert all(text.startswith("北京") and len(text) > 3 for text in texts)
    assert "\ufffd" not in "".join(texts)


@pytest.mark.parametrize("name", ["bese288", "bese-words1024"])
def test_a_character_that_is_begun_is_finished(name, monkeypatch):
    write = reciting(monkeypatch, bese.load(name), {"天地玄黄宇宙洪荒": 1}).generate
    assert {write("天地", count) for count in (1, 2, 3)} == {"天地玄"}


@pytest.mark.parametrize(
    ("draw", "weights"),
    [
        (Draw(0.5, 2, 1), [0, 25, 9, 0]),
        (Draw(1, 0, 0.85), [12, 50, 30, 0]),
        (Draw(0.5, 0, 0.85), [0, 25, 9, 0]),  # the temperature comes first
        (Draw(1, 2, 0.6), [0, 1, 0, 0]),  # and top_k too
    ],
)
def test_draws_follow_the_temperature_top_k_and_top_p(draw, weights):
    log_probs, random = np.log([0.12, 0.5, 0.3, 0.08]), np.random.default_rng(0)
    counts = np.bincount([next(draw.order(log_probs, random)) for _ in range(2000)], minlength=4)
    assert counts / 2000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)
    assert sorted(draw.order(log_probs, random)) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["bese", "bese-words", "bytes", "sentencepiece"])
def test_a_stream_is_whole_characters_and_ends_before_a_stop_string(kind, monkeypatch):
    story = STORY + " NO" + "O" * 90 + " way. " + STORY
    lm = reciting(monkeypatch, tokenizer := tokenizer_of(kind), {story: 1})
    count = len(tokenizer.encode(story)) - 5
    pieces = [*lm.stream("It", count)]
    assert len(pieces) > 20 and all(pieces) and story.startswith("".join(pieces))
    assert " way. " in "".join(pieces) == lm.generate("It", count)
    for prompt, stop, end in (
        ("It", "京, a", "in 北"),
        ("It", ["grows", "The cats of NATO", "f NASA s"], "cats o"),  # the second one falls through
        ("It was late. The cat", ["late", "cats of"], " way. It was "),  # not within the prompt
        ("It was la", "te", "It was la"),
    ):
        assert "".join(lm.stream(prompt, count, stop=stop)) == story[: story.index(end) + len(end)]
    short = lm.generate("It", 3)
    assert lm.generate("It", 3, stop=short[-2:] + "?") == short  # what was held back comes out


def test_a_stream_draws_only_what_is_read_and_leaves_the_readers_modes_alone(run):
    lm = model.load(run)
    with torch.autocast("cpu"), torch.inference_mode():
        stream, pieces = lm.stream("The", 10**7), []
        while len(pieces) < 40:
            pieces.append(next(stream))
            assert torch.is_autocast_enabled("cpu") and torch.is_inference_mode_enabled()
    assert lm.generate("The", 200).startswith("".join(pieces))
    with pytest.raises(BeseError, match="top_p"):
        lm.stream(top_p=0)  # at the call, not at the first piece


def test_a_sample_is_the_same_in_any_batch():
    lm, prompt = model.load(SHIPPED), "We all went home, and sat down by the fire to eat. " * 3
    texts = lm.generate(prompt, 90, samples=5, stop="s. ")
    assert len(set(texts)) == 5 and texts[0] == lm.generate(prompt, 90, stop="s. ")
    streamed = [""] * 3
    two_rows = model.load(SHIPPED, {"eval.batch_tokens": 256})
    for number, piece in two_rows.stream(prompt, 90, samples=3, stop="s. "):
        streamed[number] += piece
    assert streamed == texts[:3]


@pytest.mark.parametrize("kind", ["bese", "bese-words", "sentencepiece"])
def test_next_tokens_are_whole_characters_with_their_chances(kind, monkeypatch):
    shares = {"in the cats. The": 0.5, "in the category": 0.3, "in the cat北京": 0.2}
    lm = reciting(monkeypatch, tokenizer_of(kind), shares)
    found = lm.next_tokens("in the cat", 3)
    assert [text[0] for text, _ in found] == ["s", "e", "北"]
    assert [chance for _, chance in found] == pytest.approx([0.5, 0.3, 0.2], abs=1e-6)


def test_next_tokens_are_those_that_are_drawn():
    lm, prompt = model.load(SHIPPED), "It was late."
    found = dict(lm.next_tokens(prompt, 10**6))
    assert 0.98 < sum(found.values()) < 1 + 1e-6
    drawn = Counter(lm.generate(prompt, 1, temperature=1, samples=600))
    assert drawn[prompt + " The"] / 600 == pytest.approx(found[" The"], abs=0.04)
    assert drawn[prompt + "\n\n"] / 600 == pytest.approx(found[""], abs=0.03)
    command = "sample", SHIPPED, "--prompt", prompt, "--next", 20
    assert bese_lm(*command, "--json").json()[0] == {"text": " The", "probability": found[" The"]}
    assert re.match(r"(?s) +[\d.]+%  ' The'\n.*%  end of document\n", bese_lm(*command).out)


def test_the_command_prints_several_samples(run):
    flags = "--prompt", "The", "--tokens", 9, "--samples", 2, "--top-p", 0.9, "--stop", "e"
    texts = model.load(run).generate("The", 9, samples=2, top_p=0.9, stop="e")
    assert bese_lm("sample", run, *flags, "--json").json() == texts
    assert bese_lm("sample", run, *flags).ok().out == "\n--- sample 2 ---\n".join(texts) + "\n"
    bese_lm("sample", run, "--top-p", "nan").refused("--top-p")
    bese_lm("sample", run, "--stop", "").refused("stop string is empty")


def test_sampling_follows_its_seed_and_its_prompt(run):
    def text(*flags):
        return (
            bese_lm("sample", run / "model.bin", "--prompt", "Thé ", "--tokens", 20, *flags)
            .ok()
            .out
        )

    assert text().startswith("Thé ") and len(text()) > 12
    assert text("--seed", 1) == text("--seed", 1) != text("--seed", 2)
    assert text("--temperature", 0, "--seed", 1) == text("--top-k", 1, "--seed", 2)


def test_generate_is_what_sample_prints(run):
    printed = bese_lm("sample", run, "--prompt", "The ", "--tokens", 9, "--top-k", 3).ok().out
    assert printed == model.load(run).generate("The ", tokens=9, top_k=3) + "\n"


@pytest.mark.slow
def test_a_space_and_a_capital_follow_a_full_stop():
    lm, prompt = model.load(SHIPPED), "We all went home."
    texts = lm.generate(prompt, 3, temperature=1, samples=40)
    assert sum(bool(re.match(f"{prompt} [A-Z]", text)) for text in texts) >= 24


@pytest.mark.slow
def test_a_long_sample_reads_as_well_at_its_end_as_at_its_start(shared):
    def words_of(text):
        return re.findall(r"[a-z]+", text.lower())

    known = {w for text in read_documents([shared / "web/train.jsonl.gz"]) for w in words_of(text)}
    text = bese_lm("sample", SHIPPED, "--tokens", 1000).ok().out
    for half in text[: len(text) // 2], text[len(text) // 2 :]:
        words = words_of(half)
        assert len(words) > 100
        assert sum(word in known for word in words) > len(words) / 2
        assert len(set(words)) > len(words) / 3
