"""Tokens a second of `generate` on one core, by processor time, with its set-up counted.

    python benchmarks/sampling.py TEXT [--beside path/to/another/checkout] [--rounds 5]

TEXT gives the prompts. Another checkout, such as a release, takes turns with this one on its own
logs/seed1337. The model of 8M weights is random, and has that run's form and tokenizer. llama2.c
samples about 340 tokens a second from so many weights on one core.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from bese.console import markdown_table
from bese.data.documents import read_documents
from model.config import ExportConfig
from model.nn.network import random_network
from model.nn.ops import Kernels
from model.quant.modelfile import encode_model, read_model

ROOT = Path(__file__).resolve().parents[1]
SHIPPED, PLAIN = "logs/seed1337", {"eval.ttt_rank": 0, "eval.memory": 0, "eval.tilt": 0}
# Each checkout runs this. It reads a case from each line, and answers with the seconds.
TIMER = """
import functools, json, sys, time, torch, model
torch.set_num_threads(1)
load = functools.cache(lambda path, settings: model.load(path, json.loads(settings), device="cpu"))
for path, settings, options in map(json.loads, sys.stdin):
    lm, began = load(path, json.dumps(settings)), time.process_time()
    lm.generate(**options)
    print(time.process_time() - began, flush=True)
"""


def write_large_model(path: Path) -> None:
    small = read_model(ROOT / SHIPPED / "model.bin")
    plain = replace(small.config, copy_heads=0, attention_span=0)
    config = replace(plain, layers=9, width=320, heads=5, seq_len=256)
    weights = random_network(small.architecture, config, Kernels()).weights
    scoring = replace(small.scoring, stride=128)
    large = replace(small, config=config, scoring=scoring, weights={**weights})
    path.write_bytes(encode_model(large, 0.05, ExportConfig(coder="zlib")))
    print(f"The large model has {sum(each.numel() for each in weights.values()):,} weights.")


def start_timer(checkout: Path) -> subprocess.Popen[str]:
    env, pipe = os.environ | {"PYTHONPATH": str(checkout)}, subprocess.PIPE
    command = [sys.executable, "-c", TIMER]
    return subprocess.Popen(command, cwd=checkout, env=env, stdin=pipe, stdout=pipe, text=True)


def seconds(timer: subprocess.Popen[str], case: object) -> float:
    assert timer.stdin and timer.stdout
    print(json.dumps(case), file=timer.stdin, flush=True)
    return float(timer.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--rounds", type=int, default=5, help="of which the median counts")
    flags = parser.parse_args()
    text = next(each for each in read_documents([flags.text]) if len(each) >= 12_000)
    timers = [start_timer(each.resolve()) for each in (ROOT, flags.beside) if each]
    with tempfile.TemporaryDirectory() as folder:
        write_large_model(large := Path(folder, "model.bin"))
        cases: dict[str, tuple[str, dict[str, int], dict[str, Any]]] = {
            "no tilts or LoRA, 1,000 tokens": (SHIPPED, PLAIN, {"tokens": 1000}),
            "the same, 256 tokens": (SHIPPED, PLAIN, {"tokens": 256}),
            "the same, 5 tokens": (SHIPPED, PLAIN, {"tokens": 5}),
            "LoRA, 256 tokens after 300 bytes": (
                SHIPPED,
                {},
                {"tokens": 256, "prompt": text[:300]},
            ),
            "LoRA, 5 tokens after 12 kB": (SHIPPED, {}, {"tokens": 5, "prompt": text[:12_000]}),
            "16 samples of 256 tokens": (SHIPPED, PLAIN, {"tokens": 256, "samples": 16}),
            "8M weights, 256 tokens": (str(large), PLAIN, {"tokens": 256}),
            "8M weights, 16 samples": (str(large), PLAIN, {"tokens": 256, "samples": 16}),
        }
        for timer in timers:  # off the clock: imports, and numba's loops
            seconds(timer, (SHIPPED, {}, {"tokens": 50, "prompt": text[:300]}))
        rows = [["case", "seconds", "tokens a second", "beside: seconds", "ratio"]]
        for name, (path, settings, options) in cases.items():
            racing = timers if path == SHIPPED and "samples" not in options else timers[:1]
            case = path, settings, options
            rounds = [[seconds(timer, case) for timer in racing] for _ in range(flags.rounds)]
            ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
            rate = options["tokens"] * options.get("samples", 1) / ours
            beside = [f"{theirs[0]:.3f}", f"{theirs[0] / ours:.1f}"] if theirs else ["", ""]
            rows.append([name, f"{ours:.3f}", f"{rate:,.0f}", *beside])
    for timer in timers:
        timer.communicate()
    print(markdown_table(rows, left=[0]))


if __name__ == "__main__":
    main()
