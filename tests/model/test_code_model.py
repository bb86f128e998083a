"""A model of code, with a CUTE tokenizer."""

import math

import pytest

from bese import cute
from bese.data.prepare import prepare
from tests.bese.cute.samples import HARD_TEXTS, code, code_folder, write_files
from tests.commands import bese_lm
from tests.model.support import result_of, sets

pytestmark = pytest.mark.slow


def test_it_trains_scores_and_compresses_with_the_bytes_of_the_files(corpus, tmp_path):
    train, val = code_folder(tmp_path / "train"), tmp_path / "val"
    hard = "\r\n".join(text for text in HARD_TEXTS if "\0" not in text)
    write_files(val, {"a.py": "\ufeff" + code(31)[30], "b.py": hard, "__init__.py": ""})
    size = sum(path.stat().st_size for path in val.iterdir())
    config = cute.Config(vocab_size=500, baseline="none")
    prepare(cute.build(train, tmp_path / "cute", config), [train], [val], tmp_path / "data")

    flags = "--config", corpus / "tiny.toml", "--data", tmp_path / "data"
    settings = sets("train.iterations=30", "export.max_model_bytes=60000")
    bese_lm("train", *flags, *settings, "--out", tmp_path / "run").ok()
    result, model = result_of(tmp_path / "run"), tmp_path / "run" / "model.bin"
    assert (result["val_bytes"], result["lossless"]) == (size, True)
    scored = bese_lm("eval", model, "--val", val, "--json").json()
    assert (scored["val_bytes"], scored["val_tokens"]) == (size, result["val_tokens"])
    assert bese_lm("eval", model, "--val", val / "a.py", "--json").json()["val_loss"] < math.log(
        500
    )

    bese_lm("compress", model, val / "b.py", "--out", tmp_path / "b.bz").ok()
    bese_lm("decompress", model, tmp_path / "b.bz", "--out", tmp_path / "b.py").ok()
    assert (tmp_path / "b.py").read_bytes() == hard.encode()
