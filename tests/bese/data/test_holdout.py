"""The validation text of `prepare` when none is named."""

import io
import random
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bese.data.building.holdout import LONG, HoldOut
from bese.data.prepare import prepare
from tests.bese.data.support import jsonl, prose, texts_of, write
from tests.commands import run_bese

BOOK = "\n".join(prose(2000, seed=3, words=6)) + "\n"
NOTE = "\n".join(prose(3, seed=4))


@pytest.fixture
def split(tok, tmp_path):
    def run(texts, *flags):
        files = [write(tmp_path / f"{n:03}.txt", text) for n, text in enumerate(texts)]
        run_bese("prepare", "--train", *files, "--out", tmp_path / "out", *flags).ok()
        return (texts_of(tmp_path / "out", name, tok) for name in ("train", "val"))

    return run


def size(texts):
    return len("".join(texts).encode())


@pytest.mark.parametrize("texts", [[BOOK], [BOOK, NOTE], [NOTE, BOOK], [NOTE[:500], BOOK]])
def test_the_last_lines_of_a_book_are_held_out_and_a_note_is_trained_on(split, texts):
    train, (val,) = split(texts)
    assert size([val]) / size(texts) == pytest.approx(0.01, rel=0.05)
    assert train == [text.removesuffix(val) for text in texts] != texts
    assert BOOK.endswith("\n" + val)


@pytest.mark.parametrize(("gap", "ending"), [(" ", " "), ("", ""), ("\r\n", "\r\n")])
def test_without_a_line_s_end_the_cut_follows_a_word_or_a_character(split, gap, ending):
    letters = random.Random(0).choices([chr(0x4E00 + n) for n in range(500)], k=20_000)
    text = gap.join(letters) + "\n\n"
    (train,), (val,) = split([text], "--val-share", 0.1)
    assert train + val == text and train.endswith(ending)
    assert len(val) / len(text) == pytest.approx(0.1, rel=0.01)


def test_a_few_short_rows_stay_whole(split):
    rows = prose(30, words=10)
    train, val = split(rows)
    assert len(val) == 1 and sorted(train + val) == sorted(rows)


@pytest.mark.parametrize("piped", [False, True])
def test_many_documents_give_whole_ones_from_all_over(tok, tmp_path, monkeypatch, piped):
    texts = [text * (20 if n % 10 == 0 else 1) for n, text in enumerate(prose(1000, words=5))]
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(jsonl(texts))))
    source = "-" if piped else write(tmp_path / "all.jsonl", jsonl(texts))
    prepare(tok, [source], [], tmp_path / "out", val_share=0.1)
    val = texts_of(tmp_path / "out", "val", tok)
    assert texts_of(tmp_path / "out", "train", tok) == [text for text in texts if text not in val]
    assert size(val) / size(texts) == pytest.approx(0.1, rel=0.1)
    assert {texts.index(text) // 200 for text in val} == {0, 1, 2, 3, 4}


@given(
    st.lists(st.integers(0, 30) | st.integers(0, 30_000), max_size=60),
    st.integers(20 * LONG, 100 * LONG),
    st.sampled_from([0.01, 0.1, 0.5]),
    st.randoms(),
)
def test_any_sizes_give_about_the_share_and_lose_nothing(sizes, one_long, share, chance):
    texts = [b"x" * count for count in chance.sample([*sizes, one_long], len(sizes) + 1)]
    hold_out = HoldOut(map(len, texts), share)
    parts = [[part or b"" for part in hold_out.split(*each)] for each in enumerate(texts)]
    assert [kept + held for kept, held in parts] == texts
    assert sum(all(pair) for pair in parts) <= 1
    assert sum(len(held) for _, held in parts) / sum(map(len, texts)) == pytest.approx(share, 0.26)
