import shutil

import pytest

from model.submit.runs.plot import bytes_by_part
from model.train.folder import RunFolder
from tests.commands import bese_lm
from tests.model.support import (
    result_of,
)


@pytest.mark.slow
def test_plot_draws_every_run_and_keeps_names_as_text(sweep, tmp_path):
    odd = shutil.copytree(sweep / "seed1", tmp_path / "_a" / r"$\nonsense$")
    bese_lm("plot", sweep, odd, "--out", tmp_path / "runs.svg").ok()
    picture = (tmp_path / "runs.svg").read_text()
    for label in ("seed3", r"_a/$\nonsense$", "validation bits per byte", "training time", "MLP"):
        assert label in picture
    bese_lm("plot", sweep, "--out", tmp_path / "runs.doc").refused(".png")


def test_the_parts_add_up_to_the_submission(run):
    sizes = bytes_by_part(RunFolder(run))
    assert sum(sizes.values()) == result_of(run)["bytes_total"]
    assert sizes["MLP"] > sizes["attention"] > sizes["tokenizer"] > 0
