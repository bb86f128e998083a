"""The cells of notebooks/colab.ipynb, but for the one that installs."""

import json

import pytest

from model.api import train_as_asked
from tests.model.support import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("own_text", [False, True])
def test_it_trains_scores_and_samples(own_text, corpus, tmp_path, monkeypatch, capsys):
    cells = json.loads((ROOT / "notebooks" / "colab.ipynb").read_bytes())["cells"]
    install, choices, *rest = ("".join(c["source"]) for c in cells if c["cell_type"] == "code")
    assert install.startswith("%pip install")
    monkeypatch.setattr("model.api.ask_child", lambda request, verbose: train_as_asked(request))
    monkeypatch.chdir(tmp_path)
    exec(choices, names := {})
    names["TEXT"] = [str(corpus / "train.jsonl")] * own_text
    monkeypatch.setenv("ITERATIONS", "4")
    for source in rest:
        exec(source, names)
    assert names["result"].steps == 4 and ("python-docs" not in names["result"].data) == own_text
    assert "bits per byte\nThe " in capsys.readouterr().out
