"""Speed of training, scoring and export on a CPU. Run it with nothing else going.

python benchmarks/speed.py step [--config desk] [--profile]
python benchmarks/speed.py scoring MODEL_FILE TEXT...   # a model with seq_len 2048
python benchmarks/speed.py export                        # at the size of `frontier`
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from gpu import CPU, batch_of, config_of, model_of, trainer_of

import bese
from bese.data.documents import read_documents
from bese.data.encode import encode_documents
from model.evaluate.predictor import Predictor
from model.evaluate.score import Scorer
from model.export.budget import fit_model
from model.export.modelfile import decode_model, read_model
from model.export.rounding import prepare_rounding
from model.nn.gpt import token_flops
from model.submit.script import build_script
from model.train.calibration import Calibrator
from model.train.forecast import seconds_of
from model.train.schedule import Phase, Schedule
from model.train.startup import configure_torch, matrix_rate


def step(name: str, profile: bool) -> None:
    """Compiled and uncompiled steps take turns, so that both meet the same machine."""
    configure_torch(1, CPU)
    config = config_of(name, {})
    phase = Phase(0.1, 0.9, Schedule(config.train).recurrence_states()[-1], False)
    batch = batch_of(config, 1000)
    trainers = [trainer_of(config, CPU, compiled) for compiled in (False, True)]
    steps = [partial(trainer.step, trainer.passes(batch), phase, 1) for trainer in trainers]
    rounds = [[seconds_of(each, CPU, 3) for each in steps] for _ in range(11)][1:]
    plain, compiled = (median(times) for times in zip(*rounds, strict=True))
    flops = config.train.batch_tokens * token_flops(config.model, phase.recurrent)
    print(
        f"{name}: uncompiled {1000 * plain:.0f} ms, compiled {1000 * compiled:.0f} ms, ratio "
        f"{plain / compiled:.2f}; {flops / compiled / matrix_rate(CPU, torch.float32):.0%} of the "
        "matrix rate"
    )
    if profile:
        with torch.profiler.profile() as profiler:
            steps[1]()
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
    rounding = prepare_rounding(config.export.method, model.weights, model.declared, sums)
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
    parser.add_argument("--config", default="desk")
    parser.add_argument("--profile", action="store_true")
    flags = parser.parse_args()
    if flags.what == "step":
        step(flags.config, flags.profile)
    elif flags.what == "scoring":
        scoring(Path(flags.files[0]), flags.files[1:])
    else:
        export()


if __name__ == "__main__":
    main()
