"""Small configs and models, and ways to run the commands."""

import json
import os
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import bese
from model.config import Config
from model.eval.predictor import Predictor
from model.kernels.fused_heads import fused_qk_norm_rope, fused_xsa
from model.kernels.fused_mlp import TILINGS, fused_mlp
from model.nn import build_network
from model.nn.ngram import NgramTable
from model.nn.ops import Kernels
from model.quant.modelfile import TrainedModel
from model.settings import apply_settings, parse_config
from model.train.demo import demo_documents
from model.train.loader import TokenRing
from model.train.trainer import Trainer
from tests.commands import bese_lm

ROOT = Path(__file__).resolve().parents[2]
STORED = Path(__file__).with_name("version1")
CPU = torch.device("cpu")
FUSED = Kernels(
    qk_norm_rope=fused_qk_norm_rope,
    xsa=fused_xsa,
    mlp=partial(fused_mlp, tiling=TILINGS[-1]),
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


# A cap that only the export finds too small for TINY, so that a run keeps its checkpoint.
TIGHT_CAP = "export.max_model_bytes=14900"


def tight_cap(refusal):
    """The same for any model, from the refusal of a cap that is far too small."""
    least = re.search(r"needs at least ([\d,]+) bytes", refusal)[1].replace(",", "")
    return sets(f"export.max_model_bytes={int(least) + 1}")


def tiny_config(settings=()):
    base = parse_config(TINY, "tiny") | {"model.vocab_size": 288}
    return apply_settings(Config(), base | dict(settings))


def random_model(settings=(), seed=0):
    """Every weight is drawn, also those that training starts at zero."""
    config = tiny_config(settings)
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: weight.detach() + 0.2 * torch.randn(weight.shape, generator=generator)
        for name, weight in build_network(config.model, Kernels()).weights.items()
    }
    vocab = config.model.vocab_size
    pairs = torch.arange(0, vocab**2, 3)
    followers = [torch.randint(vocab, (n,), generator=generator) for n in (vocab, len(pairs))]
    table = NgramTable(followers[0], pairs, followers[1])
    tokenizer = bese.load("bese288").to_bytes()
    return TrainedModel(config.model, config.eval, True, weights, table, tokenizer)


def named(network):
    """Its weights as attributes, beside its config."""
    return SimpleNamespace(**network.weights, config=network.config, rope=network.rope)


def random_predictor(settings=()):
    return Predictor(random_model(settings), CPU)


def random_tokens(*shape, seed=0):
    return torch.randint(4, 288, shape, generator=torch.Generator().manual_seed(seed))


def sets(*assignments):
    return [f"--set={assignment}" for assignment in assignments]


# For TINY's 12 steps: the context grows after the sixth and the ninth.
EVERY_PART = sets(
    *("model.two_lanes=true", "model.smear_gate=true", "model.documents_apart=true"),
    *("train.short_context_until=0.5", "train.medium_context_until=0.75", "train.row_tokens=128"),
    *("train.table_decay=0.085", "train.scalar_decay=0.02", "train.last_decay_share=0.5"),
    *("model.attention_span=5", "model.copy_heads=2", "train.dropout=0.1"),
)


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


def without_our_packages(folder, kept=()):
    """An environment that has only torch, numpy and `kept`, of all that bese may use."""
    absent = ["bese", "model", "numba", "typer", "rich", "scipy", "sentencepiece", "constriction"]
    absent += ["datasets", "wandb", "triton"]
    absent = [name for name in absent if name not in kept]
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    return {"PYTHONPATH": str(folder)}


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


def model_of(folder):
    return (folder / "model.bin").read_bytes()


def before_step(monkeypatch, action):
    real = Trainer.step

    def step(trainer, passes, phase, number):
        action(number)
        return real(trainer, passes, phase, number)

    monkeypatch.setattr(Trainer, "step", step)


def ring_of(*sizes):
    parts = np.split(np.arange(sum(sizes), dtype=np.uint16), np.cumsum(sizes)[:-1])
    return TokenRing([SimpleNamespace(tokens=lambda part=part: part) for part in parts])


BOS = 1


APART = {"model.documents_apart": True, "model.head_gate": True}


COPYING = {"model.attention_span": 3, "model.copy_heads": 2}


BY_DOCUMENT = APART | {"eval.by_document": True, "eval.batch_tokens": 48}


ADAPTING = BY_DOCUMENT | {"eval.ttt_rank": 4, "eval.ttt_rate": 0.05, "eval.ttt_chunk": 5}


LEARNING = ADAPTING | {
    **{"eval.ttt_adapters": "learned", "eval.ttt_rate": 0.002},
    **{"eval.ttt_cache": True, "eval.ttt_late_chunk": 8},
}


PHASES = {
    **{"eval.global_documents": 2, "eval.global_phases": 2},
    **{"eval.global_rate": 0.1, "eval.global_tokens": 32},
}


CARRYING = LEARNING | PHASES | {"eval.fit_tilt": True, "eval.memory": 1.0}


def documents(*lengths):
    """Over few tokens, so that contexts repeat."""
    return [np.append(BOS, 4 + random_tokens(n, seed=n).numpy() % 5) for n in lengths]


TEXT = "\n\n".join(demo_documents()[1]).encode()


def compress(run, folder, data, *flags):
    (folder / "plain.txt").write_bytes(data)
    bese_lm("compress", run / "model.bin", folder / "plain.txt", "--out", folder / "z", *flags).ok()
    return (folder / "z").read_bytes()


def decompress(run, folder):
    return bese_lm("decompress", run / "model.bin", folder / "z", "--out", folder / "back")


def one_at_a_time(predictor, stream, stride):
    """Each target's loss, without and with the tilt, from the first window that reaches it."""
    losses, table = [], predictor.ngrams
    after_pair = dict(zip(table.pairs.tolist(), table.after_pair.tolist(), strict=True))
    for target in range(1, len(stream)):
        start = 0
        while target - start > predictor.model.config.seq_len:
            start += stride
        context = stream[start:target].tolist()
        logits = predictor.logits(torch.tensor([context]), 1)[0, 0]
        tilted = logits.clone()
        tilted[table.after_token[context[-1]]] += predictor.model.scoring.tilt
        if len(context) > 1 and (pair := context[-2] * 288 + context[-1]) in after_pair:
            tilted[after_pair[pair]] += predictor.model.scoring.tilt
        losses.append([-each.log_softmax(0)[stream[target]].item() for each in (logits, tilted)])
    return np.array(losses)


def ended(status):
    """What `spawn` returns, for a command that has ended already."""
    return SimpleNamespace(poll=lambda: status, send_signal=lambda number: None)


def files_in(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def packed_from(runs):
    entry = runs.with_name(f"{runs.name}-entry")
    bese_lm("pack", runs, "--out", entry, "--author", "Team A", "--github-id", "team-a").ok()
    return entry


def packed_and_checked(runs, *flags):
    """Each rule's finding, and the last line's."""
    report = json.loads(bese_lm("check", packed_from(runs), "--json", *flags).out)
    findings = {rule["rule"]: f"{rule['status']} {rule['detail']}" for rule in report["rules"]}
    return findings | {"passed": report["passed"], "leaderboard": report["leaderboard"]["detail"]}
