"""The pipeline from a corpus to a folder of shards, which `prepare` and `fineweb` share.

    documents -> batches -> normalise -> filter -> encode -> shards -> sort, if that is asked for

Validation goes first, unfiltered, and fills the index of the leak check. Worker threads normalise,
filter and encode. The calling thread reads, writes in order, and saves a checkpoint after each
batch, so the shards are the same for any number of workers, and for a run that was resumed.
"""

import hashlib
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from bese.api import learn, loads
from bese.console import ShowProgress, progress_bar
from bese.data.encode import DocumentEncoder, batch_normalizer, batched, byte_counts
from bese.data.filters import KEPT, LEAKED, LOW_QUALITY, PASSAGES, DocumentFilter, Piece, add_counts
from bese.data.official import OFFICIAL_SHARD_TOKENS, TextSummary, has_official_counts
from bese.data.output import Report, ShardWriter, Workspace, open_workspace, report_finished
from bese.data.shards import PREPARE_VERSION, SHARD_HEADER_BYTES
from bese.errors import BeseError, note
from bese.parallel import map_in_order, worker_count
from bese.tokenizers.base import Text, Tokenizer, to_utf8

INDEX_ROW = np.dtype([("difficulty", "<f4"), ("tokens", "<u4"), ("bytes", "<u4")])  # one a document
_SORTED_AT_ONCE = 2048  # documents


@dataclass(frozen=True)
class ShardSettings:
    """All that decides the content of the folder, beside the text and the tokenizer."""

    normalization: str = "none"
    leak_check: bool = True
    quality_filter: bool = False
    easy_to_hard: bool = False
    train_tokens: int | None = None
    shard_tokens: int = OFFICIAL_SHARD_TOKENS
    # Of the file that the tokenizer came from, so that training knows that file in any format.
    tokenizer_file_sha256: str | None = None
    prepare_version: int = PREPARE_VERSION  # make_shards.py takes that of its entry's runs

    def __post_init__(self) -> None:
        batch_normalizer(self.normalization)
        if self.train_tokens is not None and self.train_tokens < 1:
            raise BeseError(f"--train-tokens is {self.train_tokens}. Give 1 or more.")
        if not 0 < self.shard_tokens < 2**31:
            raise BeseError(f"--shard-tokens is {self.shard_tokens}. Give 1 to {2**31 - 1:,}.")


@dataclass(frozen=True)
class BuildOptions:
    """How a run is carried out. None of it changes the folder's content."""

    workers: int | None = None
    overwrite: bool = False
    progress: bool = False

    def __post_init__(self) -> None:
        worker_count(self.workers)


@dataclass(frozen=True)
class Learn:
    """A tokenizer that is to be learned from the first training documents."""

    kind: str
    vocab_size: int = 288
    documents: int = 50_000

    def __post_init__(self) -> None:
        if self.documents < 1:
            raise BeseError(f"--learn-documents is {self.documents}. Give 1 or more.")


class Corpus(ABC):
    """Where the documents come from. A document is a string, or the same in UTF-8."""

    description: str  # for the manifest, so without absolute paths
    identity: object  # JSON that changes when the text does; None if that cannot be known
    has_training = True
    normalized = False  # the text has had its normalisation already
    workers = 1  # threads that may parse; the builder sets it

    @abstractmethod
    def validation(self, scratch: Path) -> Iterator[Text]:
        """Every validation document. `scratch` is a folder that lasts as long as the run."""

    @abstractmethod
    def training(self, position: int) -> Iterator[tuple[Text, int]]:
        """The training documents from a position on, each with the position that follows it.

        They start at position 0, and are asked for only once `validation` has been read.
        """

    def share_read(self) -> float | None:
        """How much of the training text has been read, if that is known."""
        return None


def build_shards(
    corpus: Corpus,
    tokenizer: Tokenizer | Learn,
    out: Path,
    settings: ShardSettings,
    options: BuildOptions,
    check_validation: Callable[[dict[str, Any], str], None] | None = None,
) -> Report:
    """`check_validation` gets the manifest's `val` and the tokenizer's hash, and may object."""
    corpus.workers = worker_count(options.workers)
    blob = b"" if isinstance(tokenizer, Learn) else tokenizer.to_bytes()
    wish = asdict(tokenizer) if isinstance(tokenizer, Learn) else hashlib.sha256(blob).hexdigest()
    # Folders keep a digest of the request. In another form, none of them would be known again.
    asked = asdict(settings)
    version = asked.pop("prepare_version")
    request = [corpus.identity, asked, wish, version] if corpus.identity else None
    with (
        open_workspace(out, request, overwrite=options.overwrite, tokenizer=blob) as space,
        progress_bar(options.progress) as show,
    ):
        if space.already_done:
            return report_finished(out)
        builder = ShardBuilder(corpus, settings, space, show)
        if isinstance(tokenizer, Learn):
            tokenizer = builder.learn_tokenizer(tokenizer)
        entry = _tokenizer_entry(tokenizer, settings.tokenizer_file_sha256)
        val = builder.write_validation(tokenizer)
        if check_validation:
            check_validation(val, entry["sha256"])
        manifest = {
            "prepare_version": version,
            "source": corpus.description,
            "normalization": settings.normalization,
            "val": val,
            "train": builder.write_training(tokenizer),
            "tokenizer": entry,
        }
        space.publish(manifest, tokenizer.to_bytes())
    return Report.of(manifest, "resumed" if builder.resumed else "made")


@dataclass
class Batch:
    """Documents as a worker hands them back."""

    position: int  # in the corpus, after the batch
    pieces: list[Piece]  # all that was read; the other fields are of what is kept
    tokens: np.ndarray  # (tokens,) uint16
    starts: np.ndarray  # (kept,): the place of each BOS
    rows: np.ndarray  # (kept,) of INDEX_ROW
    lossless: bool

    def fit(self, room: int) -> None:
        """Drop the first document that ends beyond `room` tokens, and all that was read after."""
        count = int(np.searchsorted(self.starts, room, side="right")) - 1
        kept = [place for place, piece in enumerate(self.pieces) if piece.verdict == KEPT]
        self.pieces = self.pieces[: kept[count]]
        self.tokens = self.tokens[: self.starts[count]]
        self.starts, self.rows = self.starts[:count], self.rows[:count]


class ShardBuilder:
    """The steps of `build_shards`. Each `write_` step returns its split's part of the manifest."""

    def __init__(
        self, corpus: Corpus, settings: ShardSettings, space: Workspace, show: ShowProgress
    ) -> None:
        self.corpus, self.settings, self.space, self.show = corpus, settings, space, show
        self.normalization = "none" if corpus.normalized else settings.normalization
        self.filter = DocumentFilter(
            batch_normalizer(self.normalization),
            settings.leak_check,
            settings.quality_filter,
            rates_difficulty=settings.easy_to_hard,
            cuts_passages=settings.prepare_version > 1,
        )
        self.resumed = False

    def learn_tokenizer(self, wish: Learn) -> Tokenizer:
        """Learn from documents that training would keep. A resumed run finds the result on disk."""
        path = self.space.folder / "learned"
        if self.space.has_progress() and path.exists():
            return loads(path.read_bytes())
        self.show("learning", None, f"{wish.kind}, {wish.vocab_size:,} tokens")
        texts = filter(None, islice(self._learnable(), wish.documents))
        if (first := next(texts, None)) is None:
            raise BeseError(
                f"no text is left to learn a tokenizer from ({self.corpus.description}). The leak "
                "check leaves out all that validation has; train on other text."
            )
        tokenizer = learn(chain([first], texts), wish.kind, wish.vocab_size)
        path.write_bytes(tokenizer.to_bytes())
        return tokenizer

    def _learnable(self) -> Iterator[bytes]:
        """Without validation text, even where training is to keep it."""
        strict = replace(self.filter, leak_check=True)
        for raw in self.corpus.validation(self.space.folder):
            strict.leaks.add(*strict.normalize([to_utf8(raw)]))
        strict.leaks.seal()
        for batch, _ in batched(self.corpus.training(0)):
            pieces = strict.judge(batch, strict.normalize(batch))
            yield from (piece.text for piece in pieces if piece.verdict == KEPT)

    def batches(
        self, tokenizer: Tokenizer, documents: Iterable[tuple[Text, int]], training: bool
    ) -> Iterator[Batch]:
        encoder = DocumentEncoder(tokenizer, self.normalization)

        def work(item: tuple[list[bytes], int]) -> Batch:
            raw, position = item
            texts = encoder.normalize(raw)
            unfiltered = (Piece(KEPT, *pair) for pair in zip(raw, texts, strict=True))
            pieces = list(self.filter.judge(raw, texts) if training else unfiltered)
            kept = [piece for piece in pieces if piece.verdict == KEPT]
            raw, texts = [piece.raw for piece in kept], [piece.text for piece in kept]
            tokens = encoder.encode(raw, texts)
            starts = np.flatnonzero(tokens == tokenizer.bos_id)
            rows = np.zeros(len(texts), INDEX_ROW)
            rows["tokens"] = np.diff(starts, append=len(tokens))
            rows["bytes"] = byte_counts(texts)
            rows["difficulty"] = [piece.difficulty for piece in kept]
            lossless = training or encoder.restores(tokens, texts)
            return Batch(position, pieces, tokens, starts, rows, lossless)

        return map_in_order(
            work, batched(documents), self.corpus.workers, lambda item: sum(map(len, item[0]))
        )

    def write_validation(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """A resumed run does this again, since the leak check needs the text anyway."""
        writer = ShardWriter(self.space.folder, "val", self.settings.shard_tokens)
        summary, lossless = TextSummary(), True
        self.show("validation", None, "")
        documents = ((text, 0) for text in self.corpus.validation(self.space.folder))
        for batch in self.batches(tokenizer, documents, training=False):
            writer.write(batch.tokens, batch.starts, batch.rows["bytes"])
            lossless = lossless and batch.lossless
            for piece in batch.pieces:
                summary.add(piece.text)
                if self.corpus.has_training and self.settings.leak_check:
                    self.filter.leaks.add(piece.text)
            self.show("validation", None, _written(writer))
        if not writer.total("bytes"):
            raise BeseError(
                f"no documents with any text for validation ({self.corpus.description}). "
                "Name a file that holds some text."
            )
        facts = summary.facts()
        if has_official_counts(summary.documents, summary.size) and "official" not in facts:
            note("the validation text has the challenge's counts, but does not pass as its text.")
        return {"lossless": lossless, **facts, **writer.close()}

    def write_training(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """To be sorted, documents first go to other shards, and each gets a row in an index."""
        folder, index = self.space.folder, self.space.folder / "index"
        sort, limit = self.settings.easy_to_hard, self.settings.train_tokens
        writer = ShardWriter(folder, "unsorted" if sort else "train", self.settings.shard_tokens)
        # The state has the filter's counts, the position in the corpus, and whether `limit` is met.
        state = self.space.checkpoint()
        if state and (not sort or _resume_index(index, state)) and writer.resume(state["shards"]):
            self.resumed = True
        else:
            state = {"position": 0, "full": False, **self.filter.counts()}
            index.write_bytes(b"")

        self.filter.leaks.seal()
        wanted = self.corpus.has_training and not state["full"]
        documents = self.corpus.training(state["position"]) if wanted else ()
        for batch in self.batches(tokenizer, documents, training=True):
            if limit and len(batch.tokens) > (room := limit - writer.total("tokens")):
                batch.fit(room)
                state["full"] = True
            writer.write(batch.tokens, batch.starts, batch.rows["bytes"])
            if sort:
                with index.open("ab") as file:
                    file.write(batch.rows.tobytes())
            add_counts(state, batch.pieces)
            self.space.save(state | {"position": batch.position, "shards": writer.entries})
            shares = [self.corpus.share_read(), writer.total("tokens") / limit if limit else None]
            self.show("training", max(filter(None, shares), default=None), _written(writer))
            if state["full"]:
                break
        if self.corpus.has_training and not writer.total("bytes"):
            raise self._nothing_left(state)

        if sort:
            unsorted = [folder / entry["name"] for entry in writer.entries]
            writer = self._write_sorted(np.fromfile(index, INDEX_ROW), unsorted)
        counts = {key: state[key] for key in self.filter.counts()}
        return {"order": "easy-to-hard" if sort else "source", **counts, **writer.close()}

    def _write_sorted(self, index: np.ndarray, shards: Sequence[Path]) -> ShardWriter:
        """Copy the documents in `shards` from easy to hard. Equally hard ones keep their order."""
        shard_tokens = self.settings.shard_tokens
        writer = ShardWriter(self.space.folder, "train", shard_tokens)
        lengths = index["tokens"].astype(np.int64)
        ends = np.cumsum(lengths)  # (documents,): in the tokens of all the shards
        order = np.argsort(index["difficulty"], kind="stable")

        def read(start: int, end: int) -> Iterator[bytes]:
            while start < end:  # a document may straddle shards
                number, offset = divmod(start, shard_tokens)
                count = min(end - start, shard_tokens - offset)
                with shards[number].open("rb", buffering=0) as file:
                    file.seek(SHARD_HEADER_BYTES + 2 * offset)
                    yield file.read(2 * count)
                start += count

        for done in range(0, len(order), _SORTED_AT_ONCE):
            rows = order[done : done + _SORTED_AT_ONCE]
            spans = zip((ends[rows] - lengths[rows]).tolist(), ends[rows].tolist(), strict=True)
            tokens = np.frombuffer(b"".join(part for span in spans for part in read(*span)), "<u2")
            writer.write(tokens, np.cumsum(lengths[rows]) - lengths[rows], index["bytes"][rows])
            self.show("sorting", done / len(order), f"{done:,} documents")
        return writer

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


def _resume_index(index: Path, state: dict[str, Any]) -> bool:
    """Cut the index back to the checkpoint. False if it does not then describe the shards."""
    count = sum(entry["documents"] for entry in state["shards"])
    rows = np.fromfile(index, INDEX_ROW, count) if index.exists() else np.zeros(0, INDEX_ROW)
    with index.open("ab") as file:
        file.truncate(rows.nbytes)
    return int(rows["tokens"].sum()) == sum(entry["tokens"] for entry in state["shards"])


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
