"""Small configs and models, and ways to run the commands."""

import io
import json
import os
import socket
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import bese
from model.cli import main
from model.config import Config
from model.evaluate.predictor import Predictor
from model.export.modelfile import TrainedModel
from model.nn.fused.heads import fused_split_heads
from model.nn.fused.mlp import TILINGS, fused_mlp
from model.nn.fused.own_value import fused_own_value
from model.nn.gpt import GPT
from model.nn.kernels import Kernels
from model.nn.ngram import NgramTable
from model.settings import apply_settings, parse_config

ROOT = Path(__file__).resolve().parents[2]
CPU = torch.device("cpu")
FUSED = Kernels(
    split_heads=fused_split_heads,
    remove_own_value=fused_own_value,
    mlp=partial(fused_mlp, TILINGS[-1]),
)
MATRIX_NAMES = ("wq", "wk", "wv", "wo", "w_up", "w_down")
TABLE_NAMES = ("embed", "bigram_embed", "value_embed")

TINY = """
[model]
seq_len = 16
layers = 3
width = 32
heads = 4
kv_heads = 2
rope_dims = 4
q_gain = 2.0
bigram_rows = 64
bigram_width = 4
value_width = 4
value_layers = 1
parallel_layers = 1
own_value_layers = 1
loop_layers = 1
loop_repeats = 1

[train]
iterations = 12
max_seconds = 0
batch_tokens = 128
shuffle = true
compile = false
threads = 1
ema_decay = 0.8
qat_below = 0.3
ngram_pairs = 200
log_every = 1
val_every = 6
checkpoint_every = 4

[export]
max_model_bytes = 32000

[eval]
stride = 8
"""


def tiny_config(settings=()):
    base = parse_config(TINY, "tiny") | {"model.vocab_size": 288}
    return apply_settings(Config(), base | dict(settings))


def random_model(settings=(), seed=0):
    """Every weight is drawn, also those that training starts at zero."""
    config = tiny_config(settings)
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: weight.detach() + 0.2 * torch.randn(weight.shape, generator=generator)
        for name, weight in GPT(config.model, Kernels()).named_parameters()
    }
    vocab = config.model.vocab_size
    pairs = torch.arange(0, vocab**2, 3)
    followers = [torch.randint(vocab, (n,), generator=generator) for n in (vocab, len(pairs))]
    table = NgramTable(followers[0], pairs, followers[1])
    tokenizer = bese.load("bese288").to_bytes()
    return TrainedModel(config.model, config.eval, True, weights, table, tokenizer)


def random_predictor(settings=()):
    return Predictor(random_model(settings), CPU)


def random_tokens(*shape, seed=0):
    return torch.randint(4, 288, shape, generator=torch.Generator().manual_seed(seed))


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.out + self.err
        return self

    def refused(self, *words):
        """One message that has all of `words`, and no traceback."""
        assert self.status not in (0, None)
        assert self.err.count("error: ") == 1, self.err
        assert "Traceback" not in self.err
        for word in words:
            assert word in self.err

    def json(self):
        return json.loads(self.ok().out)


def bese_lm(*arguments, terminal=False):
    out, err = io.StringIO(), io.StringIO()
    out.isatty = lambda: terminal
    argv = ["bese-lm", *map(str, arguments)]
    with patch.object(sys, "argv", argv), redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            return Outcome(stop.code, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def sets(*assignments):
    return [f"--set={assignment}" for assignment in assignments]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, env=(), cwd=None):
    """A Python process with its output captured."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=cwd,
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)} | dict(env),
    )


def torchrun(ranks, *arguments, nodes=1, node=0, port=None, **options):
    return start(
        *("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--nnodes={nodes}"),
        *(f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port or free_port()}"),
        *arguments,
        **options,
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.terminate()
    assert status is None or process.returncode == status, output
    return output


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def metrics_of(folder, key):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]
