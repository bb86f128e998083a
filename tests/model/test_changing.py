"""The examples of docs/changing.md, applied to a copy of the sources as a researcher would."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest
import torch

from model.quant.modelfile import MODEL_FORMAT
from model.quant.quantize import row_scales
from model.train.checkpoint import decode_checkpoint
from tests.commands import bese_lm
from tests.model.support import (
    LEARNING,
    ROOT,
    TEXT,
    TIGHT_CAP,
    finish,
    metrics_of,
    result_of,
    sets,
    start,
    tight_cap,
)

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "changing.md").read_text()
GPTQ = sets("export.method=gptq", "train.calibration_tokens=512", "export.max_model_bytes=26000")
GPTQ += sets("train.qat_below=0")  # its step would follow the cap, which one run lowers


# Runs one `bese-lm` command for each line of its input, so that they share a process.
SERVER = """
import json, sys
from tests.commands import bese_lm
for line in sys.stdin:
    print(json.dumps(bese_lm(*json.loads(line)).merged()), flush=True)
"""


@pytest.fixture
def edited_clone(tmp_path):
    with ExitStack() as servers:
        yield partial(edit_a_clone, tmp_path / "clone", servers)


def edit_a_clone(folder, servers, heading):
    """Applies the diffs under `heading`, each to the file that the page names last before it.

    Returns the clone's bese-lm, and the number of lines changed in each file.
    """
    for name in ("bese", "model", "configs"):
        shutil.copytree(ROOT / name, folder / name)
    section, changed = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0], Counter()
    for diff in re.finditer(r"```diff\n(.*?)```", section, re.DOTALL):
        file = re.findall(r"`(model/\S+\.py)`", section[: diff.start()])[-1]
        text, lines = (folder / file).read_text(), diff[1].splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1
        (folder / file).write_text(text.replace(old, new))
        changed[file] += sum(line[0] in "+-" for line in lines)

    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-c", SERVER], cwd=folder, env=env, **pipes)
    servers.enter_context(server)

    def command(*arguments, status=0):
        print(json.dumps(arguments, default=str), file=server.stdin, flush=True)
        found, output = json.loads(server.stdout.readline())
        assert found == status, output
        return output

    return command, changed


def test_a_convolution_is_trained_sampled_compressed_and_restored(tiny, tmp_path, edited_clone):
    command, changed = edited_clone("A causal convolution")
    assert changed == {"model/config.py": 1, "model/nn/gpt.py": 5}
    run, text = tmp_path / "run", tmp_path / "text.txt"
    adapting = (f"{key}={value}" for key, value in LEARNING.items())
    command("train", *tiny, *sets("model.conv_width=4", *adapting), "--out", run)
    taps = MODEL_FORMAT.unpack((run / "model.bin").read_bytes(), "model.bin").arrays["conv"]
    assert taps.shape == (3, 4, 32) and taps.any(axis=2).all()
    sample = command("sample", run, "--prompt", "The", "--tokens", "40")
    assert sample.startswith("The") and len(sample) > 20
    text.write_bytes(TEXT[:150])
    command("compress", run, text, "--out", tmp_path / "z")
    command("decompress", run, tmp_path / "z", "--out", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == TEXT[:150]


def test_a_new_matrix_is_trained_rounded_counted_and_packed(tiny, corpus, tmp_path, edited_clone):
    command, changed = edited_clone("A new matrix")
    assert changed == {"model/nn/gpt.py": 2}
    stock = bese_lm("estimate", *tiny, "--json").json()
    estimate = json.loads(command("estimate", *tiny, "--json"))
    assert estimate["parameters"] == stock["parameters"] + 3 * 32 * 32
    assert estimate["flops_per_step"] == stock["flops_per_step"] + 6 * 128 * 3 * 32 * 32

    run = tmp_path / "run"
    train = ["train", *tiny, *GPTQ, "--out", run, "--resume"]
    cap = tight_cap(command(*train, *sets("export.max_model_bytes=9"), status=1))
    command(*train, *cap, status=1)  # which keeps the checkpoint
    checkpoint = decode_checkpoint((run / "checkpoint.bin").read_bytes(), "checkpoint")
    momentum = checkpoint.state["muon.0"]  # of the square matrices: wq, wo and w_gate
    assert len(momentum) == 9 and momentum.flatten(1).any(1).all()
    assert not any(name.startswith("adamw.w_gate") for name in checkpoint.state)
    command(*train)
    stored = MODEL_FORMAT.unpack((run / "model.bin").read_bytes(), "model.bin")
    codes, exponents = (
        torch.from_numpy(stored.arrays[f"w_gate{end}"]) for end in ("", ".exponents")
    )
    exact = checkpoint.state["average.w_gate"]
    in_steps = exact / row_scales(exponents.float(), stored.meta["steps"]["w_gate"])
    moment = checkpoint.calibration["w_gate.inputs"]
    harm = [
        ((each - in_steps) @ moment * (each - in_steps)).sum() for each in (codes, in_steps.round())
    ]
    assert codes.dtype == torch.int8 and codes.abs().max() <= 31 and harm[0] < 0.8 * harm[1]

    entry, data = tmp_path / "entry", ["--data", corpus / "shards"]
    command("pack", run, "--out", entry, "--author", "Team A", "--github-id", "team-a")
    assert "SKIP" not in command("check", entry, *data)
    finish(start("-I", entry / "train_gpt.py", *data, "--out", tmp_path / "again"))
    assert (tmp_path / "again" / "model.bin").read_bytes() == (run / "model.bin").read_bytes()
    refused = bese_lm("eval", run / "model.bin", "--val", corpus / "val.jsonl")
    refused.refused("other code", "w_gate", str(run / "train_gpt.py"))
    scored = finish(start("-I", run / "train_gpt.py", "--score", run / "model.bin", *data))
    assert float(scored.split("val_bpb:")[1]) == pytest.approx(result_of(run)["val_bpb"], abs=1e-6)


def test_another_optimiser_takes_muons_place_and_resumes(tiny, tmp_path, edited_clone):
    command, _ = edited_clone("The optimiser")
    run = tmp_path / "run"
    train = ["train", *tiny, "--out", run, "--resume", *sets("train.max_seconds=500")]
    command(*train, *sets(TIGHT_CAP), status=1)
    state = decode_checkpoint((run / "checkpoint.bin").read_bytes(), "checkpoint").state
    assert state["nadam.wq.step"] == 12 and "muon.0" not in state
    command(*train)
    losses = metrics_of(run, "train_loss")
    assert losses[-1] < losses[0] - 0.5 and result_of(run)["steps"] == 12
