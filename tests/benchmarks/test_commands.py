"""The benchmark of whole processes leaves no command out, and times no failure."""

import json
import re

import pytest

from benchmarks import commands
from tests.bese.samples import prose
from tests.commands import bese_lm, run_bese


@pytest.mark.parametrize(
    ("prefix", "run"),
    [("bese", run_bese), ("bese cute", lambda flag: run_bese("cute", flag)), ("bese-lm", bese_lm)],
)
def test_every_command_has_a_case(prefix, run):
    names = re.findall(r"^  (\S+)", run("--help").ok().out.partition("Commands:")[2], re.MULTILINE)
    assert names
    for name in names:
        assert any(line.startswith(f"{prefix} {name} ") for line in commands.CASES.values()), name


def test_a_case_brings_those_whose_output_it_reads():
    assert commands.with_sources(["lm-pack", "help"]) == ["help", "prepare", "lm-sweep", "lm-pack"]


def test_inputs_have_their_size_and_scored_text_is_not_trained_on(tmp_path):
    documents = [f"{number} {text}" for number, text in enumerate(prose(40, seed=1))]
    source = tmp_path / "mine.jsonl"
    source.write_text("".join(json.dumps({"text": each}) + "\n" for each in documents))
    size = commands.Size(text=900, code=5000, scored=300, stepwise=40, steps=1, seeds="1")
    folder = tmp_path / "inputs"
    commands.write_inputs(folder, size, [str(source)], [str(commands.ROOT / "bese")])
    rows = (folder / "text.jsonl").read_text().splitlines()
    text = "".join(json.loads(row)["text"] for row in rows)
    val, note = (folder / "val.txt").read_text(), (folder / "note.txt").read_text()
    assert (len(text), len(val), len(note)) == (900, 300, 40)
    assert sum(len(path.read_text()) for path in (folder / "code").iterdir()) == 5000
    assert note not in text


def test_a_process_is_measured_and_a_failure_stops_the_benchmark(tmp_path):
    program = "import time\nwhile time.process_time() < 0.1: pass\ntime.sleep(0.2)"
    wall, processor, _ = commands.measure(commands.python(program), tmp_path)
    assert 0.1 <= processor < wall - 0.15
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        commands.measure(commands.python("1 / 0"), tmp_path)
