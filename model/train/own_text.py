"""A planned run's text: read once, split, and made into shards with a tokenizer that suits it."""

import hashlib
import math
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, starmap
from pathlib import Path
from typing import NamedTuple

import orjson

import bese
from bese.data.builder import BuildOptions, Learn, ShardSettings, build_shards
from bese.data.dataset import Dataset
from bese.data.documents import read_files
from bese.data.filters import LeakIndex
from bese.data.inputs import expand_inputs
from bese.data.output import REQUEST_NAME, output_files
from bese.data.prepare import FileCorpus, HoldOut, cut_place, file_names
from bese.data.shards import UNFINISHED_NAME, Shard, read_manifest
from bese.errors import BeseError
from bese.files import provisional_folder
from bese.tokenizers.base import Tokenizer
from bese.tokenizers.decoders import split_documents
from model.train.demo import demo_files
from model.train.folder import LOCK_NAME, RunFolder
from model.train.wish import Wish

PLAN_NAME = "plan.toml"  # in a sweep's folder
LEAST_TEXT = 1000  # bytes
# Only a text's first so many bytes give validation text, and tell it from other texts. So neither
# depends on how much more is read, and a run that goes on from another is scored on the same text.
HEAD_BYTES = 2**25
MARK = "; SHA-256 "  # in the shards' description, before the digest of that head
USUAL_QUOTES = 0.05  # the share of its passages that one text may have in common with another


def written_in(folder: Path) -> Iterator[Path]:
    """The files of a run or a sweep, if it is one."""
    nested = (path.parent for path in folder.glob("**/seed*/config.toml"))
    for run in map(RunFolder, [folder, *nested]):
        yield from run.files()
        yield from (run.path / name for name in (PLAN_NAME, "sweep.json", "sweep.md", "ranking.md"))
    yield from output_files(folder / "data")


def pieces(document: str) -> Iterator[bytes]:
    """A document that is longer than a head is cut after lines, so that its start can be taken."""
    text, at = document.encode(), 0
    while len(text) - at > HEAD_BYTES:
        size = cut_place(text[at : at + HEAD_BYTES], LEAST_TEXT) or HEAD_BYTES
        yield text[at : (at := at + size)]
    yield text[at:]


def up_to(size: float, texts: Iterator[bytes]) -> Iterator[bytes]:
    while size > 0 and (text := next(texts, None)) is not None:
        size -= len(text)
        yield text


def texts_of(data: Dataset, shards: Sequence[Shard], size: int) -> list[bytes]:
    """The documents in the first `size` tokens or so."""
    runs = (shard.tokens()[:size] for shard in shards[:1])
    return [*map(bese.loads(data.tokenizer).decode_bytes, split_documents(runs, data.bos_id))]


def hold_out(texts: list[bytes], earlier: Dataset | None) -> tuple[list[bytes], list[bytes]]:
    """For training, and for validation: a tenth of a short text, and 50 kB of 1 MB.

    Text that an `earlier` run has learned would flatter the score. Then that run's is taken.
    """
    share = min(0.1, 50 / math.sqrt(sum(map(len, texts))))
    parts = starmap(HoldOut(map(len, texts), share).split, enumerate(texts))
    kept, held = ([text for text in side if text] for side in zip(*parts, strict=True))
    if earlier:
        index, learned = LeakIndex(), texts_of(earlier, earlier.train, HEAD_BYTES)
        for text in held:
            index.add(text)
        index.seal()
        quoted = index.passages.share(index.quoted(learned)) > USUAL_QUOTES
        if quoted or any(text in index for text in learned):
            return texts, texts_of(earlier, earlier.val, HEAD_BYTES)
    return kept, held


def write_lines(path: Path, texts: Iterable[bytes]) -> int:
    """As JSON lines. Returns the bytes of the texts."""
    total = 0
    with path.open("wb") as file:
        for text in texts:
            file.write(orjson.dumps({"text": text.decode(errors="ignore")}) + b"\n")
            total += len(text)
    return total


class Script(NamedTuple):
    """What a text is written in."""

    ascii_share: float  # of its bytes
    letters: int  # how many characters beyond ASCII are common in it

    @staticmethod
    def of(texts: list[bytes]) -> "Script":
        """From about a megabyte, taken from the start of each."""
        share = min(1, 2**20 / sum(map(len, texts)))
        sample = b"".join(text[: math.ceil(share * len(text))] for text in texts)
        counts = Counter(sample.decode(errors="ignore"))
        plain = sum(count for letter, count in counts.items() if letter.isascii())
        letters = sum(count >= 8 and not letter.isascii() for letter, count in counts.items())
        return Script(plain / len(sample), letters)


@dataclass(frozen=True)
class OwnText:
    """Copies of the training and the validation text, since a pipe can be read only once."""

    train: Path
    val: Path
    size: int  # bytes of training text
    script: Script
    description: str

    @staticmethod
    def read(
        wish: Wish, most: float, scratch: Path, runs: Sequence[Path], earlier: Dataset | None = None
    ) -> "OwnText":
        """About `most` bytes at most. With no text named, it is the demo's.

        The folders of `runs` may lie inside a folder of inputs. `earlier` are the shards of the run
        that this one goes on from.
        """
        inputs = (wish.text, wish.val) if wish.text else ([path] for path in demo_files(scratch))
        ours = {path.resolve() for run in runs for path in written_in(run)}
        files, val_files = (expand_inputs(names, ours) for names in inputs)
        texts = chain.from_iterable(map(pieces, read_files(files, wish.field or None)))
        head, names = [*up_to(HEAD_BYTES, texts)], file_names(files)
        if (size := sum(map(len, head))) < LEAST_TEXT:
            raise BeseError(
                f"{names}: {size:,} bytes are too little text to learn from and to hold some out. "
                f"Give at least {LEAST_TEXT:,}."
            )
        held = [*map(str.encode, read_files(val_files, wish.field or None))] if val_files else []
        digest = hashlib.sha256(repr([*map(zlib.crc32, (*head, b"", *held))]).encode()).hexdigest()
        script = Script.of(head)
        if not val_files:
            head, held = hold_out(head, earlier)
        train, val = scratch / "train.jsonl", scratch / "val.jsonl"
        write_lines(val, held)
        size = write_lines(train, chain(head, up_to(most - size, texts)))
        source = f"train: {names}; val: {file_names(val_files) or 'held out'}{MARK}{digest}"
        return OwnText(train, val, size, script, source)

    def is_source_of(self, description: str) -> bool:
        return description.partition(MARK)[2] == self.description.partition(MARK)[2]

    def write_shards(self, tokenizer: Tokenizer | Learn, out: Path) -> None:
        corpus = FileCorpus([self.train], [self.val], None, 0.01)
        corpus.description = self.description
        build_shards(corpus, tokenizer, out, ShardSettings(), BuildOptions(overwrite=True))


def source_of(shards: Path) -> str:
    return (read_manifest(shards) or {}).get("source", "")


def shards_of(run: RunFolder) -> str:
    """Of a run that has a result. A plan's move with it or its sweep. The demo's have no path."""
    source = run.saved_result().data
    for folder in (run.path, *run.path.resolve().parents[:2]) if MARK in source else ():
        if source_of(folder / "data") == source:
            return str(folder / "data")
    return run.saved_config().data.path


@contextmanager
def provisional_shards(out: Path, begun: Callable[[], bool]) -> Iterator[None]:
    """Holds `out`/data for new shards. They go again unless a run has `begun` by the end."""
    folder = out / "data"
    if out.exists() and not out.is_dir():
        raise BeseError(f"{out} is a file. Give --out a folder.")
    found = {path.name for path in folder.glob("*")} - {LOCK_NAME, UNFINISHED_NAME}
    in_use = any(out.glob("*/config.toml")) or any(out.glob("*/*/config.toml"))  # by a sweep
    if found and (in_use or MARK not in source_of(folder)):  # else a kill has left them
        raise BeseError(f"a run would overwrite {folder}. Choose another --out.")
    with provisional_folder(folder), RunFolder(folder).locked():
        try:
            yield
        finally:
            if not begun():
                shutil.rmtree(folder / UNFINISHED_NAME, ignore_errors=True)
                for path in [*output_files(folder), folder / REQUEST_NAME]:
                    with suppress(OSError):  # Windows deletes no open file
                        path.unlink()
