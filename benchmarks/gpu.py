"""Checks the CUDA path against CPU fp32, then rehearses the full-size recipes. No network.

    python benchmarks/gpu.py            # one GPU
    python benchmarks/gpu.py --small    # any device, small and uncompiled: checks the script

The tokens are made up, with documents of about FineWeb's length. The status is 1 if a check fails.
It runs in a clone with only torch, numpy, triton and numba installed, and says what it skips then.
"""

import argparse
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # bese need not be installed

import bese
from bese.data.dataset import Dataset
from bese.data.shards import Shard, shard_header
from model.config import Config
from model.eval.predictor import Predictor
from model.eval.score import Scorer
from model.kernels.autotune import select_kernels
from model.kernels.choose import DTYPES
from model.nn import token_flops
from model.nn.ngram import NgramTable
from model.quant.budget import fit_model
from model.quant.calibration import Calibrator
from model.quant.modelfile import TrainedModel, decode_model, make_quantizer
from model.recipes import CONFIG_FOLDER, load_config
from model.settings import Settings, apply_settings
from model.train.dry_run import DryRun
from model.train.folder import RunFolder
from model.train.loader import BatchShare
from model.train.schedule import Phase
from model.train.script import build_script
from model.train.setup import Job, choose_precision
from model.train.trainer import Trainer
from model.world import World

CPU = World(torch.device("cpu"))
DOCUMENT_TOKENS = {"bese": 1600, "frontier": 750}
VALIDATION_DOCUMENTS = 50_000 // 8  # one device's share
# Milliseconds a step on one of 8 H100s, before and after recurrence, as their authors report them.
MARKS = {"bese": {"plain": 82, "recurrent": 122}, "frontier": {"plain": 96, "recurrent": 141}}
FULL: Settings = {"train.batch_tokens": 98_304}
# Every kernel at its real head width and sequence length, in a model that a CPU can follow.
NARROW: Settings = {
    **{"model.layers": 2, "model.width": 128, "model.heads": 2, "model.kv_heads": 1},
    **{"model.loop_layers": 1, "model.loop_repeats": 1, "model.q_gain": 2.0},
    "model.parallel_layers": 1,
    **{"train.batch_tokens": 6144, "eval.stride": 1024, "eval.ttt_chunk": 256},
}
SMALL: Settings = NARROW | {
    **{"model.width": 32, "model.seq_len": 64, "train.batch_tokens": 128, "eval.stride": 32},
    **{"model.vocab_size": 288, "eval.ttt_chunk": 32},
    **{"train.iterations": 4, "train.calibration_tokens": 128, "train.compile": False},
}
# In the place of the trellis, whose stream needs that package.
WITHOUT_CONSTRICTION: Settings = {"export.method": "gptq", "export.coder": "lzma"}


def config_of(name: str, settings: Settings) -> Config:
    path = CONFIG_FOLDER / f"{name}.toml"
    vocab = bese.load(load_config(path, {}).data.stand_in).vocab_size
    config = load_config(path, {"model.vocab_size": vocab} | settings)
    if config.export.used_coder == "ans" and not find_spec("constriction"):
        print(f"SKIP {name}: export by {config.export.method} needs constriction. GPTQ stands in.")
        return apply_settings(config, WITHOUT_CONSTRICTION)
    return config


def made_up(config: Config, count: int, document_tokens: int) -> np.ndarray:
    random = np.random.default_rng(0)
    stream = 4 + random.zipf(1.3, count) % (config.model.vocab_size - 4)
    lengths = random.lognormal(np.log(document_tokens) - 0.5, 1, count).astype(np.int64) + 2
    starts = np.cumsum(lengths) - lengths[0]
    stream[starts[starts < count]] = config.model.bos_id
    return stream


def batch_of(config: Config, document_tokens: int) -> Tensor:
    rows, length = config.train.batch_tokens // config.stepped.seq_len, config.stepped.seq_len + 1
    return torch.from_numpy(made_up(config, rows * length, document_tokens)).view(rows, length)


def trainer_of(config: Config, world: World, compiled: bool) -> Trainer:
    dtype, shape = DTYPES[choose_precision(config, world)], BatchShare(config, world).shape
    selection = select_kernels(config, world, dtype, compiled, shape)
    return Trainer(config, world, selection.kernels, 0.2, compiled)


def model_of(config: Config, trainer: Trainer) -> TrainedModel:
    weights = {name: weight.detach().cpu() for name, weight in trainer.weights.items()}
    table = NgramTable.empty(config.model.vocab_size)
    return TrainedModel(config.model, config.eval, True, weights, table, b"")


def loss_and_gradient(trainer: Trainer, batch: Tensor) -> tuple[float, Tensor]:
    phase = Phase(1.0, 0.9, True, True)
    loss = sum(trainer.pass_loss(part, phase).item() for part in trainer.passes(batch))
    found = [weight.grad.flatten().cpu() for weight in trainer.model.parameters()]  # type: ignore[union-attr]
    return loss, torch.cat(found) / (trainer.scaler.scale if trainer.scaler else 1)


def differences(config: Config, world: World, compiled: bool) -> dict[str, tuple[float, float]]:
    """Each measured difference from CPU fp32, and the most that bf16 may explain."""
    batch = batch_of(config, config.model.seq_len // 3)
    in_fp32 = apply_settings(config, {"train.precision": "fp32"})
    exact, fast = trainer_of(in_fp32, CPU, False), trainer_of(config, world, compiled)
    for number in range(1, 6):  # so that no weight is still zero
        exact.step(exact.passes(batch), Phase(1.0, 0.9, True, False), number)
    fast.restore(exact.state())
    losses, gradients = zip(
        *(loss_and_gradient(each, batch) for each in (exact, fast)), strict=True
    )
    results = {
        "loss": (abs(losses[1] / losses[0] - 1), 0.01),
        "gradients": (((gradients[1] - gradients[0]).norm() / gradients[0].norm()).item(), 0.1),
    }

    model, cut = model_of(config, exact), config.model.seq_len // 2 + 5
    if config.model.documents_apart:
        predictor, tokens = Predictor(model, world.device), world.send(batch[:, :-1].clone())
        tokens[:, cut] = config.model.bos_id
        before = predictor.logits(tokens, config.model.seq_len - cut)
        tokens[:, :cut] = 7
        after = predictor.logits(tokens, config.model.seq_len - cut)
        results["leak between documents"] = ((after - before).abs().max().item(), 1e-4)

    calibrator = Calibrator(Predictor(model, world.device).network, world, config.export.method)
    calibrator.add(world.send(batch), True)
    sums = calibrator.total()
    rounding = make_quantizer(config.export.method, model.weights, model.declared, sums)
    budget = sum(weight.numel() for weight in model.weights.values())
    blob, _ = fit_model(model, replace(config.export, coder="lzma"), budget, rounding)
    stream = made_up(config, 4 * config.model.seq_len, config.model.seq_len)
    scores = [
        Scorer(stream, len(stream), on).final(Predictor(each, on.device))[1].nats
        for each, on in ((model, CPU), (decode_model(blob, "the export"), world))
    ]
    return results | {"score of the exported file": (abs(scores[1] / scores[0] - 1), 0.02)}


def made_up_data(config: Config, document_tokens: int, documents: int, folder: Path) -> Dataset:
    """One shard, which serves for training and for validation."""
    stream, model = made_up(config, documents * document_tokens, document_tokens), config.model
    path = folder / "shard.bin"
    path.write_bytes(shard_header(len(stream)) + stream.astype("<u2").tobytes())
    shards = (Shard(path, len(stream), model.vocab_size, model.bos_id),)
    return Dataset(
        tokenizer=bese.load(config.data.stand_in).to_bytes(),
        vocab_size=model.vocab_size,
        bos_id=model.bos_id,
        token_bytes=np.ones(model.vocab_size),
        lossless=True,
        normalization="none",
        train=shards,
        val=shards,
        val_tokens=len(stream),
        val_bytes=len(stream),
        val_documents=documents,
        official_text=False,
        crlf=False,
        preparation={"leak_check": False},
        **dict.fromkeys(("tokenizer_sha256", "kind", "val_text_id", "fingerprint", "source"), ""),
    )


def time_recipe(name: str, config: Config, world: World, small: bool) -> None:
    sizes = (40, 8) if small else (DOCUMENT_TOKENS[name], VALIDATION_DOCUMENTS)
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        data = made_up_data(config, *sizes, Path(scratch))
        script = build_script(config, data.tokenizer)
        job = Job.of(config, data, script, b"", RunFolder(Path(scratch, "run")), world, [])
        dry_run = DryRun(job)
        found = dry_run.predict(resume=False)
    for line in dry_run.setup.selection.report:
        print(f"{name}: {line}")
    for phase, seconds in found.step_seconds.items():
        speed, recurrent = config.train.batch_tokens / seconds, phase == "recurrent"
        share = speed * token_flops(config.stepped, recurrent) / job.log.matrix_rate
        print(
            f"{name}: step {'after' if recurrent else 'before'} recurrence "
            f"{1000 * seconds:.1f} ms, {speed:,.0f} tokens/s, {share:.0%} of the matrix rate "
            f"(mark: {MARKS[name][phase]})"
        )
    print(
        f"{name}: final scoring and the plain pass of {sizes[1]:,} documents, a device's share "
        f"among 8, take about {found.eval_seconds:,.0f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    small, world, began = parser.parse_args().small, World(), time.perf_counter()
    if not (small or world.on_gpu):
        sys.exit("error: there is no CUDA device. --small checks the script on a CPU.")
    print(f"{world.hardware()}, torch {torch.__version__}")
    failed = False
    for name in DOCUMENT_TOKENS:
        config = config_of(name, SMALL if small else NARROW)
        for check, (found, allowed) in differences(config, world, not small).items():
            failed |= not found <= allowed
            status = "PASS" if found <= allowed else "FAIL"
            print(f"{status} {name}: {check} {found:.2g} (at most {allowed:g})", flush=True)
    for name in DOCUMENT_TOKENS:
        torch.compiler.reset()
        time_recipe(name, config_of(name, SMALL if small else FULL), world, small)
    print(f"took {time.perf_counter() - began:.0f} s")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
