"""Loss curves of three shrunken recipes, as version 1 trained them. Never regenerate them."""

import json

import pytest

import bese
from bese.data.prepare import prepare
from tests.commands import bese_lm
from tests.model.support import STORED, metrics_of, result_of, sets

pytestmark = pytest.mark.slow

CURVES = json.loads((STORED / "curves.json").read_text())


@pytest.mark.parametrize("name", CURVES)
def test_a_recipe_learns_what_it_always_has(name, tmp_path):
    text, pinned = (STORED / "text.txt").read_text(), CURVES[name]
    lines = [json.dumps({"text": text[start : start + 60]}) for start in range(0, len(text), 45)]
    (tmp_path / "train.jsonl").write_text("\n".join(lines))
    (tmp_path / "recipe.toml").write_text(pinned["config"])
    prepare(bese.load("bese288"), [tmp_path / "train.jsonl"], [STORED / "val.txt"], tmp_path / "d")
    flags = ["--config", tmp_path / "recipe.toml", "--data", tmp_path / "d"]
    flags += sets("train.held_out_share=0", "train.span_share=1e6")  # these runs are short
    bese_lm("train", *flags, "--out", tmp_path / "run").ok()
    result = result_of(tmp_path / "run")
    assert metrics_of(tmp_path / "run", "train_loss") == pytest.approx(
        pinned["train_loss"], abs=2e-4
    )
    assert result["pre_quant_val_bpb"] == pytest.approx(pinned["pre_quant_val_bpb"], abs=2e-4)
    assert result["val_bpb"] == pytest.approx(pinned["val_bpb"], abs=0.01)  # a code may round apart
