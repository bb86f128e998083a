"""What each part of `desk_best` is worth, and which vocabulary suits the desk track.

    python benchmarks/parts.py TRAIN.jsonl.gz --out DIR [--only training export scoring vocabulary]

Scores are on 70 documents held out of the training file. Every figure is kept in DIR, so the
command can be stopped and run again, or shared out among cores with --only and --seeds.
"""

import argparse
import json
import random
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

import bese
from bese.data.documents import read_documents
from bese.data.normalize import normalizer
from bese.data.prepare import prepare
from model.evaluate.predictor import Predictor
from model.export.budget import fit_model, plan_size
from model.export.gptq import CalibratedRounding
from model.export.modelfile import TrainedModel, decode_model
from model.nn.weights import Role
from model.recipes import CONFIG_FOLDER, load_config
from model.settings import Settings
from model.submit.script import build_script
from model.train.folder import RunFolder
from model.train.run import Run
from model.train.setup import Setup
from model.train.startup import open_training_data
from model.train.training import Trained, train_stage
from model.world import World

HELD_OUT = 70
EQUAL_STEPS: Settings = {"train.iterations": 400, "train.max_seconds": 0}
EQUAL_TIME: Settings = {"train.max_seconds": 50}
TRAINING: dict[str, Settings] = {
    "all parts": {},
    "without row normalisation": {"train.normalize_rows": False},
    "without Polar Express": {"train.polar_express": False},
    "without the floor on the rate": {"train.min_rate": 0.0},
    "without the head gate": {"model.head_gate": False},
    "without documents apart": {"model.documents_apart": False},
}
VOCABULARIES = [
    *[("bese", size) for size in (1024, 288, 4096, 8192)],
    *[("sentencepiece", size) for size in (1024, 8192)],
    ("bese with an all-capitals marker", 1024),
]


def mark_capitals(text: str) -> str:
    """A word in capitals becomes a marker and the word in small letters, which can be undone.

    The marker is the newline, a single symbol that the normalised text never uses.
    """
    return re.sub(r"(?<![A-Za-z])[A-Z]{2,}(?![A-Za-z])", lambda word: "\n" + word[0].lower(), text)


class Stopped(NamedTuple):
    setup: Setup
    trained: Trained


class Bench:
    def __init__(self, source: str, out: Path) -> None:
        self.out, self.results = out, out / "results.jsonl"
        out.mkdir(parents=True, exist_ok=True)
        self.results.touch()
        documents = list(map(normalizer("challenge"), read_documents([source])))
        random.Random(0).shuffle(documents)
        self.splits = {"train": documents[HELD_OUT:], "val": documents[:HELD_OUT]}
        self.val_bytes = sum(len(text.encode()) for text in self.splits["val"])

    def rows(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.results.read_text().splitlines()]

    def has(self, group: str, name: str, seed: int) -> bool:
        return any((r["group"], r["name"], r["seed"]) == (group, name, seed) for r in self.rows())

    def note(self, group: str, name: str, seed: int, **figures: float) -> None:
        with self.results.open("a") as file:
            print(json.dumps({"group": group, "name": name, "seed": seed, **figures}), file=file)
        print(group, name, seed, figures, flush=True)

    def shards(self, kind: str, size: int) -> Path:
        folder = self.out / f"{kind}-{size}".replace(" ", "-")
        if not folder.exists():
            spell: Callable[[str], str] = mark_capitals if "marker" in kind else str
            with TemporaryDirectory() as scratch:
                for name, texts in self.splits.items():
                    lines = [json.dumps({"text": spell(text)}) + "\n" for text in texts]
                    Path(scratch, f"{name}.jsonl").write_text("".join(lines))
                train, val = [Path(scratch, "train.jsonl")], [Path(scratch, "val.jsonl")]
                tokenizer = bese.learn(read_documents(train), kind.split()[0], size)
                prepare(tokenizer, train, val, folder, workers=1)
        return folder

    def train(self, shards: Path, seed: int, settings: Settings) -> Stopped:
        """Stops before export, and returns the run with its weights."""
        torch.compiler.reset()
        quiet = {"train.seed": seed, "train.val_every": 0, "train.checkpoint_every": 0}
        asked = load_config(CONFIG_FOLDER / "desk_best.toml", quiet | settings)
        config, data = open_training_data(asked, shards)
        with TemporaryDirectory() as scratch, ExitStack() as held:
            script = build_script(config, data.tokenizer)
            setup = Run(config, data, script, RunFolder(Path(scratch)), World(), []).set_up()
            return Stopped(setup, train_stage(setup, False, held))

    def bpb(self, run: Stopped, model: TrainedModel | None = None, **scoring: Any) -> float:
        """By document with no adaptation, over the bytes of the text before any marking."""
        model = model or run.trained.model
        settings = replace(replace(model.scoring, memory=0.0, ttt_rank=0), **scoring)
        score = run.setup.scorer.final(
            Predictor(replace(model, scoring=settings), run.setup.world.device)
        )[1]
        return replace(score, bytes=self.val_bytes).bpb

    def export(self, run: Stopped, seed: int) -> None:
        """Loss against the unrounded model, at the size where nearest rounding has 3.6 bits."""
        model, exact = run.trained.model, self.bpb(run)
        plain = replace(run.setup.config.export, method="nearest", coder="lzma")
        config = replace(run.setup.config, export=plain)
        sizes = range(1000, 10**6, 1000)
        budget = next(n for n in sizes if plan_size(config, model.tokenizer, n).bits >= 3.6)
        for name, coder, rounding in (
            ("nearest, LZMA", "lzma", None),
            ("GPTQ, LZMA, equal steps", "lzma", unshared(run.trained)),
            (
                "GPTQ, LZMA, bits shared out",
                "lzma",
                run.trained.rounding(),
            ),
            (
                "GPTQ, ANS, bits shared out",
                "ans",
                run.trained.rounding(),
            ),
        ):
            blob, _ = fit_model(model, replace(plain, coder=coder), budget, rounding)
            lost = self.bpb(run, decode_model(blob, name)) - exact
            self.note("export", name, seed, bpb=lost, bytes=len(blob))

    def scoring(self, run: Stopped, seed: int) -> None:
        full = run.setup.config.eval
        variants: dict[str, dict[str, Any]] = {
            "sliding window": {"by_document": False},
            "by document": {},
            "and the memory tilt": {"memory": full.memory},
            "and test-time training": {"ttt_rank": full.ttt_rank},
            "and both": {"memory": full.memory, "ttt_rank": full.ttt_rank},
        }
        for name, settings in variants.items():
            self.note("scoring", name, seed, bpb=self.bpb(run, **settings))

    def table(self) -> str:
        found: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        for row in self.rows():
            found[row["group"], row["name"]][row["seed"]] = row["bpb"]
        lines = ["| group | variant | seeds | bpb | against the group's first |", "|---" * 5 + "|"]
        for (group, name), scores in sorted(found.items(), key=lambda item: item[0][0]):
            first = next(each for (g, _), each in found.items() if g == group)
            gaps = [scores[seed] - first[seed] for seed in scores if seed in first]
            cells = [spread([*scores.values()], ""), "" if scores is first else spread(gaps, "+")]
            lines.append(f"| {group} | {name} | {len(scores)} | {' | '.join(cells)} |")
        return "\n".join(lines)


def spread(values: list[float], sign: str) -> str:
    deviation = f" ± {stdev(values):.4f}" if len(values) > 1 else ""
    return f"{mean(values):{sign}.4f}{deviation}" if values else ""


def unshared(trained: Trained) -> CalibratedRounding:
    """GPTQ alone: each row's scale follows its own size, as in nearest rounding."""
    model, rounding = trained.model, trained.rounding()
    assert rounding is not None
    for name in rounding.sizes:
        size = model.weights[name].square().mean(-1, keepdim=True).sqrt()
        rounding.sizes[name] = size if model.declared[name].role is Role.MATRIX else size / 4
    return rounding


def main() -> None:
    groups = ["training", "export", "scoring", "vocabulary"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="*", choices=groups, default=groups)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1337, 42, 314])
    flags = parser.parse_args()
    bench = Bench(flags.source, flags.out)
    usual = bese.load(load_config(CONFIG_FOLDER / "desk_best.toml", {}).data.stand_in).vocab_size
    for seed in flags.seeds:
        missing = [
            group
            for group, last in (("export", "GPTQ, ANS, bits shared out"), ("scoring", "and both"))
            if group in flags.only and not bench.has(group, last, seed)
        ]
        for name, settings in TRAINING.items():
            wanted = "training" in flags.only and not bench.has("training", name, seed)
            if wanted or (missing and not settings):
                run = bench.train(bench.shards("bese", usual), seed, EQUAL_STEPS | settings)
                bench.note("training", name, seed, bpb=bench.bpb(run))
                for group in [] if settings else missing:
                    getattr(bench, group)(run, seed)
        for kind, size in VOCABULARIES if "vocabulary" in flags.only else []:
            if not bench.has("vocabulary", name := f"{kind}, {size:,}", seed):
                run = bench.train(bench.shards(kind, size), seed, EQUAL_TIME)
                bench.note(
                    "vocabulary, with the memory tilt", name, seed, bpb=bench.bpb(run, memory=1.0)
                )
                bench.note("vocabulary", name, seed, bpb=bench.bpb(run), steps=run.trained.steps)
    print(bench.table())


if __name__ == "__main__":
    main()
