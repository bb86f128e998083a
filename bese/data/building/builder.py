"""From a corpus to a finished folder: validation first, then the training documents that pass."""

import hashlib
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import bese
from bese.data.building.corpus import Corpus
from bese.data.building.leaks import LeakIndex
from bese.data.building.ordering import INDEX_ROW, write_sorted
from bese.data.building.screen import (
    KEPT,
    LEAKED,
    LOW_QUALITY,
    PASSAGES,
    Judged,
    Screen,
    add_counts,
)
from bese.data.building.workspace import Workspace, open_workspace
from bese.data.building.writer import ShardWriter
from bese.data.dataset import open_dataset
from bese.data.encode import DocumentEncoder, batched
from bese.data.manifest import PREPARE_VERSION, read_manifest
from bese.data.normalize import batch_normalizer
from bese.data.reading.records import note
from bese.data.settings import Handling, Learn, Report, ShardSettings
from bese.data.tally import TextTally, has_official_counts
from bese.errors import BeseError
from bese.parallel import map_in_order, worker_count
from bese.progress import ShowProgress, progress_bar
from bese.tokenizers.contract import Tokenizer
from bese.tokenizers.texts import Text, to_utf8


@dataclass
class Batch:
    """Documents as a worker hands them back."""

    position: int  # in the corpus, after the batch
    judged: list[Judged]  # all that was read; the other fields are of what is kept
    tokens: np.ndarray
    starts: np.ndarray
    rows: np.ndarray  # of INDEX_ROW
    lossless: bool

    def cut(self, count: int) -> None:
        """Forget the kept documents after the first `count`, and all that was read after them."""
        kept = [place for place, each in enumerate(self.judged) if each.verdict == KEPT]
        self.judged = self.judged[: kept[count]]
        self.tokens = self.tokens[: self.starts[count]]
        self.starts, self.rows = self.starts[:count], self.rows[:count]


@dataclass
class ShardBuilder:
    corpus: Corpus
    settings: ShardSettings
    space: Workspace
    workers: int
    show: ShowProgress

    def __post_init__(self) -> None:
        self.normalization = "none" if self.corpus.normalized else self.settings.normalization
        checks = self.settings.leak_check, self.settings.quality_filter, self.settings.easy_to_hard
        self.screen = Screen(LeakIndex(), batch_normalizer(self.normalization), *checks)
        self.resumed = False
        self.corpus.workers = self.workers

    def _remember(self, validation_text: bytes) -> None:
        if self.corpus.has_training and self.settings.leak_check:
            self.screen.leaks.add(validation_text)

    def learn(self, wish: Learn) -> Tokenizer:
        """Learn from documents that training would keep. A resumed run finds the result on disk."""
        path = self.space.folder / "learned"
        if self.space.has_progress() and path.exists():
            return bese.loads(path.read_bytes())
        self.show("learning", None, f"{wish.kind}, {wish.vocab_size:,} tokens")
        tokenizer = bese.learn(
            islice(self._learnable(), wish.documents), wish.kind, wish.vocab_size
        )
        path.write_bytes(tokenizer.to_bytes())
        return tokenizer

    def _learnable(self) -> Iterator[bytes]:
        """Without validation text, even where training is to keep it."""
        screen = replace(self.screen, leak_check=True)
        for raw in self.corpus.validation(self.space.folder):
            screen.leaks.add(*screen.normalize([to_utf8(raw)]))
        screen.leaks.seal()
        for batch, _ in batched(self.corpus.training(0)):
            judged = screen.judge(batch, screen.normalize(batch))
            yield from (each.text for each in judged if each.verdict == KEPT)

    def batches(
        self, tokenizer: Tokenizer, documents: Iterable[tuple[Text, int]], training: bool
    ) -> Iterator[Batch]:
        encoder = DocumentEncoder(tokenizer, self.normalization)

        def work(item: tuple[list[bytes], int]) -> Batch:
            raw, position = item
            texts = encoder.normalize(raw)
            unfiltered = (Judged(KEPT, *pair) for pair in zip(raw, texts, strict=True))
            judged = list(self.screen.judge(raw, texts) if training else unfiltered)
            kept = [each for each in judged if each.verdict == KEPT]
            raw, texts = [each.raw for each in kept], [each.text for each in kept]
            tokens = encoder.encode(raw, texts)
            starts = np.flatnonzero(tokens == tokenizer.bos_id)
            rows = np.zeros(len(texts), INDEX_ROW)
            rows["tokens"] = np.diff(starts, append=len(tokens))
            rows["bytes"] = [len(text) for text in texts]
            rows["difficulty"] = [each.difficulty for each in kept]
            lossless = training or encoder.restores(tokens, texts)
            return Batch(position, judged, tokens, starts, rows, lossless)

        return map_in_order(
            work, batched(documents), self.workers, lambda item: sum(map(len, item[0]))
        )

    def write_validation(self, tokenizer: Tokenizer) -> dict[str, Any]:
        writer = ShardWriter(self.space.folder, "val", self.settings.shard_tokens)
        tally, lossless = TextTally(), True
        self.show("validation", None, "")
        documents = ((text, 0) for text in self.corpus.validation(self.space.folder))
        for batch in self.batches(tokenizer, documents, training=False):
            writer.write(batch.tokens, batch.starts, batch.rows["bytes"])
            lossless = lossless and batch.lossless
            for each in batch.judged:
                tally.add(each.text)
                self._remember(each.text)
            self.show("validation", None, _written(writer))
        if not writer.total("bytes"):
            raise BeseError(
                f"no documents with any text for validation ({self.corpus.description}). "
                "Name a file that holds some text."
            )
        facts = tally.facts()
        if has_official_counts(tally.documents, tally.size) and "official" not in facts:
            note("the validation text has the challenge's counts, but does not pass as its text.")
        return {"lossless": lossless, **facts, **writer.close()}

    def write_training(self, tokenizer: Tokenizer) -> dict[str, Any]:
        settings, folder = self.settings, self.space.folder
        split = "unsorted" if settings.easy_to_hard else "train"
        writer = ShardWriter(folder, split, settings.shard_tokens)
        index = folder / "index"
        state = self.space.checkpoint()
        if state and self._resume_index(index, state) and writer.resume(state["shards"]):
            self.resumed = True
        else:
            state = {"position": 0, "full": False, **self.screen.counts()}
            index.write_bytes(b"")
        self.screen.leaks.seal()
        limit = settings.train_tokens
        wanted = self.corpus.has_training and not state["full"]
        documents = self.corpus.training(state["position"]) if wanted else ()
        for batch in self.batches(tokenizer, documents, training=True):
            if limit and len(batch.tokens) > (room := limit - writer.total("tokens")):
                batch.cut(int(np.searchsorted(batch.starts, room, side="right")) - 1)
                state["full"] = True
            writer.write(batch.tokens, batch.starts, batch.rows["bytes"])
            if settings.easy_to_hard:
                with index.open("ab") as file:
                    file.write(batch.rows.tobytes())
            add_counts(state, batch.judged)
            self.space.save(state | {"position": batch.position, "shards": writer.entries})
            shares = [self.corpus.share_read(), writer.total("tokens") / limit if limit else None]
            self.show("training", max(filter(None, shares), default=None), _written(writer))
            if state["full"]:
                break
        if self.corpus.has_training and not writer.total("bytes"):
            raise self._nothing_left(state)
        if settings.easy_to_hard:
            unsorted = [folder / entry["name"] for entry in writer.entries]
            writer = ShardWriter(folder, "train", settings.shard_tokens)
            rows = np.fromfile(index, INDEX_ROW)
            write_sorted(rows, unsorted, settings.shard_tokens, writer, self.show)
        return {
            "order": "easy-to-hard" if settings.easy_to_hard else "source",
            **{key: state[key] for key in self.screen.counts()},
            **writer.close(),
        }

    def _resume_index(self, index: Path, state: dict[str, Any]) -> bool:
        if not self.settings.easy_to_hard:
            return True
        count = sum(entry["documents"] for entry in state["shards"])
        rows = np.fromfile(index, INDEX_ROW, count) if index.exists() else np.zeros(0, INDEX_ROW)
        with index.open("ab") as file:
            file.truncate(rows.nbytes)
        return int(rows["tokens"].sum()) == sum(entry["tokens"] for entry in state["shards"])

    def _nothing_left(self, state: dict[str, Any]) -> BeseError:
        if state["full"]:
            cause = "The first is longer than --train-tokens; raise that"
        elif state[LOW_QUALITY]:
            cause = f"{state[LOW_QUALITY]:,} failed the quality filter; drop --quality-filter"
        elif leaks := (state[LEAKED] or 0) + (state[PASSAGES] or 0):
            cause = f"The leak check found {leaks:,} in validation; train on other text"
        else:
            cause = "Name more text"
        return BeseError(f"no documents are left to train on ({self.corpus.description}). {cause}.")


def _written(writer: ShardWriter) -> str:
    return f"{writer.total('documents'):,} documents, {writer.total('tokens') / 1e6:,.0f}M tokens"


def _tokenizer_entry(tokenizer: Tokenizer, file_sha256: str | None) -> dict[str, Any]:
    blob = tokenizer.to_bytes()
    sha256 = hashlib.sha256(blob).hexdigest()
    return {
        "kind": tokenizer.kind,
        "sha256": sha256,
        **({} if file_sha256 in (None, sha256) else {"file_sha256": file_sha256}),
        "bos_id": int(tokenizer.bos_id),
        "token_bytes": np.asarray(tokenizer.token_bytes).tolist(),
        "base64": b64encode(blob).decode(),
    }


def report_finished(out: Path) -> Report:
    """The report of a folder that an earlier run made, once its shards are seen to be sound."""
    try:
        for shard in open_dataset(out, need_train=False).train:
            shard.verify()
    except BeseError as error:
        raise BeseError(f"{error} To do so in this folder, add --overwrite.") from None
    return Report.of(read_manifest(out) or {}, "unchanged")


def build_shards(
    corpus: Corpus,
    tokenizer: Tokenizer | Learn,
    out: Path,
    settings: ShardSettings,
    handling: Handling,
    check_validation: Callable[[dict[str, Any], str], None] | None = None,
) -> Report:
    """`check_validation` gets the manifest's `val` and the tokenizer's hash, and may object."""
    workers = worker_count(handling.workers)
    blob = b"" if isinstance(tokenizer, Learn) else tokenizer.to_bytes()
    wish = asdict(tokenizer) if isinstance(tokenizer, Learn) else hashlib.sha256(blob).hexdigest()
    request = (
        [corpus.identity, asdict(settings), wish, PREPARE_VERSION] if corpus.identity else None
    )
    with (
        open_workspace(out, request, overwrite=handling.overwrite, tokenizer=blob) as space,
        progress_bar(handling.progress) as show,
    ):
        if space.already_done:
            return report_finished(out)
        builder = ShardBuilder(corpus, settings, space, workers, show)
        if isinstance(tokenizer, Learn):
            tokenizer = builder.learn(tokenizer)
        entry = _tokenizer_entry(tokenizer, settings.tokenizer_file_sha256)
        val = builder.write_validation(tokenizer)
        if check_validation:
            check_validation(val, entry["sha256"])
        manifest = {
            "prepare_version": PREPARE_VERSION,
            "source": corpus.description,
            "normalization": settings.normalization,
            "val": val,
            "train": builder.write_training(tokenizer),
            "tokenizer": entry,
        }
        space.publish(manifest, tokenizer.to_bytes())
    return Report.of(manifest, "resumed" if builder.resumed else "made")
