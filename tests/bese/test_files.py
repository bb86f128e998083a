import signal
import subprocess
import sys

import pytest

from bese.files import draft_folder


def test_a_failed_draft_leaves_not_even_the_folders_made_for_it(tmp_path):
    with pytest.raises(KeyboardInterrupt), draft_folder(tmp_path / "a/b", ".draft-") as draft:
        (draft / "half").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_draft_moved_into_place_is_an_ordinary_folder(tmp_path):
    with draft_folder(tmp_path / "a", ".draft-") as draft:
        draft.replace(tmp_path / "a/out")
    assert list((tmp_path / "a").iterdir()) == [tmp_path / "a/out"]
    assert (tmp_path / "a/out").stat().st_mode == (tmp_path / "a").stat().st_mode


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_the_process_and_leaves_no_draft(number, tmp_path):
    program = f"""
import pathlib, signal
from bese.files import draft_folder
signal.signal({number}, signal.SIG_DFL)
with draft_folder(pathlib.Path({str(tmp_path)!r}, "new"), ".draft") as draft:
    (draft / "half").write_text("written")
    signal.raise_signal({number})
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == -number
    assert not any(tmp_path.iterdir())
