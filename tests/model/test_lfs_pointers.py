"""A clone without Git LFS has a pointer in the place of each large file."""

import shutil

import pytest

from tests.bese.data.support import LFS_POINTER
from tests.commands import bese_lm


@pytest.mark.parametrize(
    "line",
    [
        "eval pointer --val pointer",
        "info pointer",
        "sample pointer",
        "decompress {run}/model.bin pointer --out text",
        "train --config pointer",
    ],
)
def test_each_command_names_a_pointer(run, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pointer").write_text(LFS_POINTER)
    bese_lm(*(word.format(run=run) for word in line.split())).refused("is a Git LFS pointer")


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["model.bin", "*.log"])
def test_check_names_a_pointer(packed, tmp_path, pattern):
    folder = shutil.copytree(packed, tmp_path / "entry")
    next(folder.glob(pattern)).write_text(LFS_POINTER)
    status, printed = bese_lm("check", folder).merged()
    assert status and "Git LFS pointer" in " ".join(printed.split())
