"""From a corpus to a finished folder: validation first, then the training documents that pass."""

import hashlib
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import bese
from bese.data.building.corpus import Corpus
from bese.data.building.ordering import INDEX_ROW, write_sorted
from bese.data.building.screen import LeakIndex, Wording
from bese.data.building.workspace import Workspace, open_workspace
from bese.data.building.writer import ShardWriter
from bese.data.dataset import open_dataset
from bese.data.encode import DocumentEncoder, batched
from bese.data.manifest import read_manifest
from bese.data.normalize import batch_normalizer
from bese.data.reading.records import note
from bese.data.settings import Handling, Learn, Report, ShardSettings
from bese.data.tally import TextTally, has_official_counts
from bese.errors import BeseError
from bese.parallel import map_in_order, worker_count
from bese.progress import ShowProgress, progress_bar
from bese.tokenizers.contract import Tokenizer
from bese.tokenizers.texts import Text, to_utf8

KEPT, LEAKED, LOW_QUALITY = "kept", "leaked", "low_quality"


@dataclass
class Batch:
    """Documents as a worker hands them back."""

    position: int  # in the corpus, after the batch
    verdicts: list[str]  # on each document read; the other fields are of those kept
    texts: list[bytes]
    tokens: np.ndarray
    starts: np.ndarray
    rows: np.ndarray  # of INDEX_ROW
    lossless: bool

    def cut(self, count: int) -> None:
        """Forget the kept documents after the first `count`, and all that was read after them."""
        kept = [place for place, verdict in enumerate(self.verdicts) if verdict == KEPT]
        self.verdicts = self.verdicts[: kept[count]]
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
        self.leaks = LeakIndex()
        self.resumed = False
        self.corpus.workers = self.workers

    def judge(self, text: bytes) -> tuple[str, float]:
        """The verdict on a training document, and its difficulty if the order needs that."""
        settings = self.settings
        if settings.leak_check and text in self.leaks:
            return LEAKED, 0
        if not (settings.quality_filter or settings.easy_to_hard):
            return KEPT, 0
        wording = Wording(text.decode())
        if settings.quality_filter and wording.is_low_quality():
            return LOW_QUALITY, 0
        return KEPT, wording.difficulty() if settings.easy_to_hard else 0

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
        normalize = batch_normalizer(self.normalization)
        for raw in self.corpus.validation(self.space.folder):
            self.leaks.add(*normalize([to_utf8(raw)]))
        for raw, _ in self.corpus.training(0):
            (text,) = normalize([to_utf8(raw)])
            if text not in self.leaks and self.judge(text)[0] == KEPT:
                yield text

    def batches(
        self, tokenizer: Tokenizer, documents: Iterable[tuple[Text, int]], training: bool
    ) -> Iterator[Batch]:
        encoder = DocumentEncoder(tokenizer, self.normalization)

        def work(item: tuple[list[bytes], int]) -> Batch:
            raw, position = item
            texts = encoder.normalize(raw)
            judged = [self.judge(text) if training else (KEPT, 0) for text in texts]
            verdicts = [verdict for verdict, _ in judged]
            kept = [place for place, verdict in enumerate(verdicts) if verdict == KEPT]
            raw, texts = [raw[place] for place in kept], [texts[place] for place in kept]
            tokens = encoder.encode(raw, texts)
            starts = np.flatnonzero(tokens == tokenizer.bos_id)
            rows = np.zeros(len(texts), INDEX_ROW)
            rows["tokens"] = np.diff(starts, append=len(tokens))
            rows["bytes"] = [len(text) for text in texts]
            rows["difficulty"] = [judged[place][1] for place in kept]
            lossless = training or encoder.restores(tokens, texts)
            return Batch(position, verdicts, texts, tokens, starts, rows, lossless)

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
            for text in batch.texts:
                tally.add(text)
                self.leaks.add(text)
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
            state = {"position": 0, "full": False, LEAKED: 0, LOW_QUALITY: 0}
            index.write_bytes(b"")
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
            for verdict in (LEAKED, LOW_QUALITY):
                state[verdict] += batch.verdicts.count(verdict)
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
            LEAKED: state[LEAKED] if settings.leak_check else None,
            LOW_QUALITY: state[LOW_QUALITY] if settings.quality_filter else None,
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
        elif state[LEAKED]:
            cause = f"The leak check found {state[LEAKED]:,} in validation; train on other text"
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
    request = [corpus.identity, asdict(settings), wish] if corpus.identity else None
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
            "source": corpus.description,
            "normalization": settings.normalization,
            "val": val,
            "train": builder.write_training(tokenizer),
            "tokenizer": entry,
        }
        space.publish(manifest, tokenizer.to_bytes())
    return Report.of(manifest, "resumed" if builder.resumed else "made")
