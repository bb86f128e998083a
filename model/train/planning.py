"""A planned run: from a `Wish` to shards and a config file.

The rules are in plan.py. What comes out is an ordinary run, of an ordinary config.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import torch

import bese
from bese.data.builder import Learn
from bese.data.dataset import Dataset, open_shards
from bese.errors import BeseError
from bese.files import write_atomic
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.decoders import split_documents
from model.config import Config
from model.kernels.choose import matrix_rate
from model.nn import build_network
from model.nn.network import declarations
from model.quant.modelfile import read_model
from model.recipes import find_config, load_config
from model.settings import Settings, format_setting, override
from model.train.init_from import any_start
from model.train.own_text import MARK, OwnText, provisional_shards, shards_of, source_of
from model.train.plan import BYTES_PER_TOKEN, Budget, Corpus, choose_network, config_of, plan
from model.train.sizing import cores_of
from model.train.wish import USUAL_MINUTES, Wish
from model.world import World

DEMO_MINUTES = 0.5
CORE_RATE, GPU_RATE, FASTEST_RATE = 1e11, 3e13, 1e15  # FLOP a second: usual ones, and any GPU's
MOSTLY_ASCII = 0.9  # of the bytes. BESE's alphabet spells the others with three symbols each.
PLAN_TITLE = "# Planned by bese. The runs beside this file take it as their config.\n"
LIMITS = "export.max", "train.max_seconds", "train.threads"  # the settings that make a budget


def needs_plan(wish: Wish, name: str | None, asked: Settings) -> bool:
    """Whether the rules choose the settings. With nothing named at all, they do for the demo."""
    return not name and (bool(wish) or not (asked.get("data.path") or asked.get("train.init_from")))


def measure_budget(wish: Wish, asked: Settings, world: World, share: float = 1) -> Budget:
    """All ranks must call it. A run gets `share` times the devices or threads of `world`."""
    own = wish.text or asked.get("data.path") or asked.get("train.init_from")
    usual = 60 * (wish.minutes or (USUAL_MINUTES if own else DEMO_MINUTES))
    limits = {key: value for key, value in asked.items() if key.startswith(LIMITS)}
    config = override({"train.max_seconds": usual}, limits)
    seconds, threads = config.train.max_seconds or usual, config.train.threads
    size = min(config.export.max_model_bytes, config.export.max_bytes)
    if "train.iterations" in asked and not wish.minutes:  # no timing, so that a seed repeats
        return Budget(seconds, size, *((GPU_RATE, 0) if world.on_gpu else (CORE_RATE, 1)))
    if threads:
        torch.set_num_threads(threads)
        share = max(1, share)
    rate = share * min(matrix_rate(world), FASTEST_RATE * world.size)
    return Budget(seconds, size, rate, share * cores_of(world), world.size * max(1, round(share)))


def corpus_of(data: Dataset) -> Corpus:
    runs = (shard.tokens() for shard in data.val)
    longest = max(map(len, split_documents(runs, data.bos_id)))
    return Corpus(sum(each.count for each in data.train), data.vocab_size, data.val_tokens, longest)


class Parent(NamedTuple):
    """The run that this one goes on from. Without one, all is empty."""

    network: Settings | None = None
    model_file: str = ""
    shards: Dataset | None = None  # if they are still there

    @staticmethod
    def of(init_from: str) -> "Parent":
        path, run = any_start(Path(init_from))
        network = {f"model.{name}": value for name, value in vars(read_model(path).config).items()}
        with suppress(BeseError):
            if run and (folder := shards_of(run)):
                return Parent(network, str(path), open_shards(Path(folder), path))
        return Parent(network, str(path))


@dataclass(frozen=True, kw_only=True)
class Planner:
    """For one rank. New shards go to `out`/data, and outlast `held` only if a run has `begun`."""

    wish: Wish
    name: str | None  # of a config that takes the rules' place
    asked: Settings
    budget: Budget
    out: Path
    scratch: Path
    held: ExitStack
    begun: Callable[[], bool]

    def settle(self, path: Path) -> tuple[Settings, list[str]]:
        """The settings that lead to its shards, and the lines that tell the plan.

        The rules' config is written to `path`. What has begun keeps the plan that it has.
        """
        wish, asked, own = self.wish, self.asked, self.out / "data"
        if wish.text and asked.get("data.path"):
            raise BeseError("text and --data both say what to train on. Give one.")
        # These only said how to make the shards, or were a config's for other ones.
        spent = {"data.tokenizer": "", "model.vocab_size": 0}
        to_own = {k: v for k, v in spent.items() if self.name or k in asked} | {
            "data.path": str(own)
        }
        if self.begun():
            named = wish.text and not wish.piped  # a pipe need not be fed again
            if named and not self.read(0).is_source_of(source_of(own)):
                raise BeseError(f"{self.out} was begun on other text. Name that, or another --out.")
            return to_own if MARK in source_of(own) and not asked.get("data.path") else {}, []

        parent = Parent.of(asked["train.init_from"]) if asked.get("train.init_from") else Parent()
        if self.name:
            named_data = load_config(find_config(self.name, {}), {}).data
            self.make_shards(parent, math.inf, named_data.tokenizer or named_data.stand_in)
            return to_own, []
        if asked.get("data.path") or (parent.model_file and not wish.text):
            where = {"data.path": asked.get("data.path") or self.shards_of(parent)}
        else:
            endless = config_of(plan(self.budget, Corpus(1e15), asked, parent.network), asked)
            self.make_shards(parent, 2 * BYTES_PER_TOKEN * self.budget.tokens(endless.stepped))
            where = to_own
        return {} if asked.get("data.path") else where, self.write(path, asked | where, parent)

    def shards_of(self, parent: Parent) -> str:
        if not parent.shards:
            raise BeseError(
                f"the shards of {parent.model_file} are not there. Name text or --data."
            )
        return str(parent.shards.val[0].path.parent)

    def read(self, most_bytes: float, earlier: Dataset | None = None) -> OwnText:
        runs = [self.out, *map(Path, filter(None, [self.asked.get("train.init_from")]))]
        return OwnText.read(self.wish, most_bytes, self.scratch, runs, earlier)

    def make_shards(self, parent: Parent, most_bytes: float, usual_tokenizer: str = "") -> None:
        text = self.read(most_bytes, parent.shards)
        tokenizer: Tokenizer | Learn
        if named := self.asked.get("data.tokenizer") or parent.model_file or usual_tokenizer:
            tokenizer = bese.load(named)
        else:
            ascii_share, letters = text.script
            corpus = Corpus(text.size / BYTES_PER_TOKEN, letters=letters)
            guess = choose_network(self.budget, corpus, self.asked)["model.vocab_size"]
            size = self.asked.get("model.vocab_size") or guess
            tokenizer = Learn("bese-words" if ascii_share > MOSTLY_ASCII else "bytes", size)
        self.held.enter_context(provisional_shards(self.out, self.begun))
        text.write_shards(tokenizer, self.out / "data")

    def write(self, path: Path, asked: Settings, parent: Parent) -> list[str]:
        tokenizer = asked.get("data.tokenizer")
        data = open_shards(Path(asked["data.path"]), Path(tokenizer) if tokenizer else None)
        corpus, asked = corpus_of(data), asked | {"model.vocab_size": data.vocab_size}
        settings = plan(self.budget, corpus, asked, parent.network)
        settings |= {"data.path": asked["data.path"], "model.bos_id": data.bos_id}
        write_atomic(path, PLAN_TITLE + "".join(starmap(format_setting, settings.items())))
        return [*self.describe(config_of(settings, asked), data, corpus)]

    def describe(self, config: Config, data: Dataset, corpus: Corpus) -> Iterator[str]:
        model, train, batch = config.model, config.train, config.train.batch_tokens
        weights = sum(each.shape.numel() for each in declarations(build_network, model).values())
        steps = min(train.iterations, math.ceil(self.budget.tokens(config.stepped) / batch))
        yield (
            f"plan: text      {corpus.tokens:,} tokens, from a {data.kind} vocabulary of "
            f"{data.vocab_size:,}; {data.val_bytes:,} bytes to score"
        )
        yield (
            f"plan: network   {model.layers} layers of {model.width}, context {model.seq_len:,}; "
            f"{weights:,} weights in at most {config.export.max_model_bytes:,} bytes"
        )
        yield (
            f"plan: training  about {steps:,} steps of {batch:,} tokens, or "
            f"{steps * batch / corpus.tokens:.2g} epochs, within {train.max_seconds:g} s"
            + ", compiling included"
            * train.compile
        )
        yield (
            f"plan: rates     learning rate {train.matrix_lr:.2g}, weight decay "
            f"{train.weight_decay:.2g}, dropout {train.dropout:.2g}"
        )
