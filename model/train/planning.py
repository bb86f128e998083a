"""A planned run: from a `Wish` to shards and a config file.

The rules are in plan.py. What comes out is an ordinary run, of an ordinary config.
"""

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

import torch

import bese
from bese.data.builder import Learn
from bese.data.dataset import Dataset, open_shards
from bese.data.shards import read_manifest
from bese.errors import BeseError
from bese.files import provisional_folder, write_atomic
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.decoders import split_documents
from model.config import Config
from model.kernels.choose import matrix_rate
from model.nn import build_network
from model.nn.network import declarations
from model.quant.modelfile import read_model
from model.recipes import find_config, load_config
from model.settings import BASE, Settings, format_setting, override
from model.train.folder import RunFolder
from model.train.init_from import find_start
from model.train.own_text import MARK, OwnText
from model.train.plan import BYTES_PER_TOKEN, Budget, Corpus, config_of, plan
from model.train.wish import USUAL_MINUTES, Wish
from model.world import World

DEMO_MINUTES = 0.5
NOMINAL_RATE, FASTEST_RATE = 1e11, 1e15  # FLOP a second: of a core, and of any one GPU
MOSTLY_ASCII = 0.9  # of the bytes. BESE's alphabet spells the others with three symbols each.
LIMITS = "export.max", "train.max_seconds", "train.threads"  # the settings that make a budget


def needs_plan(wish: Wish, name: str | None, settings: Settings) -> bool:
    """With nothing named at all, it is the demo."""
    return bool(wish) or not (name or settings.get("data.path") or settings.get("train.init_from"))


def measure_budget(wish: Wish, asked: Settings, world: World, share: float = 1) -> Budget:
    """All ranks must call it. A run gets `share` times the devices or threads of `world`."""
    limits = {k: v for k, v in (wish.limits() | asked).items() if k.startswith(LIMITS)}
    own = wish.text or asked.get("data.path") or asked.get("train.init_from")
    usual = 60 * (wish.minutes or (USUAL_MINUTES if own else DEMO_MINUTES))
    config = override({"train.max_seconds": usual}, limits)
    seconds, threads = config.train.max_seconds or usual, config.train.threads
    size = min(config.export.max_model_bytes, config.export.max_bytes)
    if "train.iterations" in asked and not wish.minutes:  # no timing, so that a seed repeats
        return Budget(seconds, size, NOMINAL_RATE, world.on_gpu)
    if threads:
        torch.set_num_threads(threads)
        share = max(1, share)
    rate = share * min(matrix_rate(world), FASTEST_RATE * world.size)
    return Budget(seconds, size, rate, world.on_gpu, world.size * max(1, round(share)))


def corpus_of(data: Dataset) -> Corpus:
    runs = (shard.tokens() for shard in data.val)
    longest = max(map(len, split_documents(runs, data.bos_id)))
    return Corpus(sum(each.count for each in data.train), data.vocab_size, data.val_tokens, longest)


class Start(NamedTuple):
    """Of the run that this one goes on from. Without one, all is empty."""

    network: Settings | None = None
    model_file: str = ""
    shards: str = ""  # if they are still there

    @staticmethod
    def of(named: str) -> "Start":
        first = min(Path(named).glob("seed*/"), default=Path(named))  # a sweep has one network
        path, _ = find_start(str(first), Config().train.seed)
        network = {f"model.{name}": value for name, value in vars(read_model(path).config).items()}
        run = RunFolder(path.parent)
        shards = run.shards() if path == run.model and run.config.is_file() else ""
        return Start(network, str(path), shards if shards and Path(shards).is_dir() else "")


def without_tokenizer(asked: Settings) -> Settings:
    """Where a plan makes the shards, the settings that said how are spent."""
    spent = () if asked.get("data.path") else ("data.tokenizer", "model.vocab_size")
    return {key: value for key, value in asked.items() if key not in spent}


@dataclass(frozen=True)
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

    def write_config(self, path: Path) -> list[str]:
        """Returns the lines that tell the plan."""
        wish, asked, init_from = self.wish, self.asked, self.asked.get("train.init_from")
        if wish.text and asked.get("data.path"):
            raise BeseError("text and --data both say what to train on. Give one.")
        start = Start.of(init_from) if init_from else Start()
        settings, lines = self.named(start) if self.name else self.by_rules(start)
        write_atomic(path, "".join(starmap(format_setting, (settings | wish.limits()).items())))
        return lines

    def named(self, start: Start) -> tuple[Settings, list[str]]:
        base = find_config(self.name, {}).resolve()
        settings: Settings = {BASE: str(base)}
        if self.wish.text:
            own = load_config(base, {}).data
            shards = self.make_shards(start, math.inf, own.tokenizer or own.stand_in)
            settings |= {"data.path": shards, "data.tokenizer": "", "model.vocab_size": 0}
        return settings, []

    def by_rules(self, start: Start) -> tuple[Settings, list[str]]:
        budget, asked = self.budget, without_tokenizer(self.asked)
        shards = "" if self.wish.text else asked.get("data.path") or start.shards
        if start.model_file and not (shards or self.wish.text):
            raise BeseError(
                f"the shards of {start.model_file} are not there. Name text, or --data."
            )
        if not shards:
            endless = config_of(plan(budget, Corpus(1e15), asked, start.network), asked)
            shards = self.make_shards(start, 2 * BYTES_PER_TOKEN * budget.tokens(endless.stepped))
        tokenizer = asked.get("data.tokenizer")
        data = open_shards(Path(shards), Path(tokenizer) if tokenizer else None)
        settings = plan(budget, corpus := corpus_of(data), asked, start.network)
        settings |= {"data.path": shards, "model.bos_id": data.bos_id}
        return settings, [*self.describe(config_of(settings, asked), data, corpus)]

    def make_shards(self, start: Start, most_bytes: float, usual_tokenizer: str = "") -> str:
        earlier = open_shards(Path(start.shards), Path(start.model_file)) if start.shards else None
        text = OwnText.read(self.wish, most_bytes, self.scratch, self.out, earlier)
        tokenizer: Tokenizer | Learn
        if named := self.asked.get("data.tokenizer") or start.model_file or usual_tokenizer:
            tokenizer = bese.load(named)
        else:
            guess = plan(self.budget, Corpus(text.size / BYTES_PER_TOKEN), self.asked)
            size = self.asked.get("model.vocab_size") or guess["model.vocab_size"]
            tokenizer = Learn("bese-words" if text.ascii_share > MOSTLY_ASCII else "bytes", size)
        self.held.enter_context(provisional_shards(self.out, self.begun))
        text.write_shards(tokenizer, self.out / "data")
        return str(self.out / "data")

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


def require_same_text(wish: Wish, shards: str, scratch: Path, out: Path) -> None:
    """Of a run or sweep that goes on with its plan. A pipe need not be fed again."""
    if wish.text and not wish.piped:
        source = ((shards and read_manifest(Path(shards))) or {}).get("source", "")
        if not OwnText.read(wish, 0, scratch, out).is_source_of(source):
            raise BeseError(f"{out} was begun on other text. Name that, or choose another --out.")


@contextmanager
def provisional_shards(out: Path, begun: Callable[[], bool]) -> Iterator[None]:
    """Holds `out`/data for a plan. It goes again if the block ends before anything has `begun`."""
    folder = out / "data"
    if out.exists() and not out.is_dir():
        raise BeseError(f"{out} is a file. Give --out a folder.")
    ours = MARK in (read_manifest(folder) or {}).get("source", "")  # a kill has left them
    if not ours and any(not path.name.startswith(".") for path in folder.glob("*")):
        raise BeseError(f"a run would overwrite {folder}. Choose another --out.")
    with provisional_folder(folder), RunFolder(folder).locked():
        try:
            yield
        finally:
            for path in [] if begun() else folder.iterdir():
                with suppress(OSError):  # Windows deletes no open file
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
