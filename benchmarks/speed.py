"""Speed of training, scoring and export on a CPU. Run it with nothing else going.

python benchmarks/speed.py step [--config desk_best] [--set KEY=VALUE]... [--threads N]
    [--busy N] [--profile]    # an empty TORCHINDUCTOR_CACHE_DIR gives the cold wait
python benchmarks/speed.py scoring MODEL_FILE TEXT...   # a model with seq_len 2048
python benchmarks/speed.py export                        # at the size of `frontier`
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from timeit import timeit

import model.config  # noqa: F401  # before torch, whose threads it tells not to spin

# isort: split
import torch
from gpu import CPU, batch_of, config_of, model_of, trainer_of

import bese
from bese.data.documents import read_documents
from bese.data.encode import encode_documents
from model.eval.predictor import Predictor
from model.eval.score import Scorer
from model.kernels.choose import matrix_rate
from model.nn import token_flops
from model.quant.budget import fit_model
from model.quant.calibration import Calibrator
from model.quant.modelfile import decode_model, make_quantizer, read_model
from model.settings import parse_assignments
from model.train.schedule import Phase, Schedule
from model.train.script import build_script
from model.train.setup import configure_torch


def seconds_of(action: Callable[[], object], repeats: int = 1) -> float:
    return timeit(action, number=repeats) / repeats


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in others:
            process.kill()


def step(name: str, sets: list[str], threads: int, busy: int, profile: bool) -> None:
    """Compiled and uncompiled steps take turns, so that both meet the same machine."""
    configure_torch(threads, CPU)
    config = config_of(name, parse_assignments(sets))
    phase = Phase(0.1, 0.9, Schedule(config.train).recurrence_states()[-1], False)
    batch, rate = batch_of(config, 1000), matrix_rate(CPU)
    flops = config.train.batch_tokens * token_flops(config.stepped, phase.recurrent)
    ways = {"uncompiled": False} | ({"compiled": True} if config.train.compile else {})
    trainers = [trainer_of(config, CPU, compiled) for compiled in ways.values()]
    steps = [partial(trainer.step, trainer.passes(batch), phase, 1) for trainer in trainers]
    waits = [seconds_of(each) for each in steps]
    with busy_processes(busy):
        rounds = [[seconds_of(each, 3) for each in steps] for _ in range(7)]
    print(f"{name} in {trainers[0].model.dtype}; the matrix rate is {rate / 1e9:.0f} GFLOP/s")
    for way, wait, *times in zip(ways, waits, *rounds, strict=True):
        pace = median(times)
        print(f"{way}: {1000 * pace:.0f} ms, {flops / pace / rate:.0%} of it; first {wait:.0f} s")
    if profile:
        with torch.profiler.profile() as profiler:
            steps[-1]()
        for event in sorted(profiler.key_averages(), key=lambda e: -e.self_cpu_time_total)[:8]:
            print(f"{event.self_cpu_time_total / 1000:8.1f} ms  {event.key[:60]}")


def scoring(path: Path, inputs: list[str]) -> None:
    configure_torch(1, CPU)
    model = read_model(path)
    text = encode_documents(bese.loads(model.tokenizer), read_documents(inputs), "challenge")
    scorer = Scorer(text.tokens, text.bytes, CPU, may_compile=False)
    plain = replace(model.scoring, memory=0.0, ttt_rank=0)
    for name, settings in (
        ("stride 64", replace(plain, by_document=False, stride=64)),
        ("by document, stride 512", replace(plain, by_document=True, stride=512)),
    ):
        began = time.perf_counter()
        score = scorer.final(Predictor(replace(model, scoring=settings), CPU.device))[1]
        print(f"{name}: {score.bpb:.5f} bpb, {time.perf_counter() - began:.1f} s")


def export() -> None:
    """On random weights: the time does not depend on what they have learned."""
    config = config_of("frontier", {"model.seq_len": 512, "train.batch_tokens": 2048})
    trainer = trainer_of(config, CPU, compiled=False)
    for name in ("wo", "w_down"):
        trainer.weights[name].detach().normal_(std=0.02)
    calibrator = Calibrator(trainer.model, CPU, config.export.method)
    calibrator.add(batch_of(config, 750), True)
    tokenizer = bese.load(config.data.stand_in).to_bytes()
    model = replace(model_of(config, trainer), tokenizer=tokenizer)
    budget = config.export.model_budget(len(build_script(config, tokenizer)))
    began = time.perf_counter()
    sums = calibrator.total()
    rounding = make_quantizer(config.export.method, model.weights, model.declared, sums)
    blob, _ = fit_model(model, config.export, budget, rounding)
    exported = time.perf_counter()
    decode_model(blob, "the export")
    print(
        f"{exported - began:.0f} s to export and {time.perf_counter() - exported:.0f} s to load, "
        f"with {torch.get_num_threads()} thread(s); {len(blob) / budget:.2%} of the cap"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["step", "scoring", "export"])
    parser.add_argument("files", nargs="*")
    parser.add_argument("--config", default="desk_best")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--busy", type=int, default=0, help="processes to run beside it")
    parser.add_argument("--profile", action="store_true")
    flags = parser.parse_args()
    if flags.what == "step":
        step(flags.config, flags.set, flags.threads, flags.busy, flags.profile)
    elif flags.what == "scoring":
        scoring(Path(flags.files[0]), flags.files[1:])
    else:
        export()


if __name__ == "__main__":
    main()
