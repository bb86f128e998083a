"""The challenge's repository as a corpus: its raw documents, or the text in its shards."""

import json
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from bese.data.building.corpus import Corpus
from bese.data.hub.remote import RemoteFile, Repository
from bese.data.official import (
    OFFICIAL_MODEL_DIGEST,
    OFFICIAL_VAL_BYTES,
    OFFICIAL_VAL_DOCUMENTS,
    OFFICIAL_VAL_TOKENS,
)
from bese.data.reading import records
from bese.data.reading.json_blocks import TidyLines
from bese.data.shards import SHARD_HEADER_BYTES, shard_header, shard_name
from bese.errors import BeseError
from bese.tokenizers.pieces import PieceDecoder, split_documents
from bese.tokenizers.texts import Text

DOCUMENTS = "datasets/docs_selected.jsonl"
SIDECAR = "datasets/docs_selected.source_manifest.json"
MODEL = "datasets/tokenizers/fineweb_1024_bpe.model"
SHARDS = "datasets/datasets/fineweb10B_sp1024"


def check_count(name: str, what: str, found: object, published: object) -> None:
    if found != published:
        found, published = (f"{n:,}" if isinstance(n, int) else n for n in (found, published))
        raise BeseError(
            f"{name} has {found} {what}, where {published} is published: it is cut, altered or "
            "other data. Fetch it again, or accept it with --no-check-counts."
        )


def check_validation(name: str, val: dict[str, Any], normalized: bool, tokenizer: str) -> None:
    """Hold a manifest's `val` to those of the published counts that apply to it."""
    check_count(name, "validation documents", val["documents"], OFFICIAL_VAL_DOCUMENTS)
    if normalized:
        check_count(name, "validation bytes", val["bytes"], OFFICIAL_VAL_BYTES)
    if tokenizer.startswith(OFFICIAL_MODEL_DIGEST):
        check_count(name, "validation tokens", val["tokens"], OFFICIAL_VAL_TOKENS)


def published_shards(repository: Repository, split: str) -> Iterator[RemoteFile]:
    for index in count():
        find = repository.find if index else repository.require
        if not (file := find(f"{SHARDS}/{shard_name(split, index)}")):
            return
        yield file


def tokens_in(file: RemoteFile) -> int:
    return (file.size - SHARD_HEADER_BYTES) // 2


class RawDocuments(Corpus):
    """docs_selected.jsonl, streamed. A position is a byte offset, so a resumed run seeks."""

    def __init__(self, repository: Repository, check_counts: bool) -> None:
        self._file = file = repository.require(DOCUMENTS)
        self._start = self._read = 0
        self.description = f"docs_selected.jsonl of {repository.description}"
        self.identity = [DOCUMENTS, file.size, file.tag, check_counts]
        if check_counts and (sidecar := repository.find(SIDECAR)):
            content = sidecar.open().read()
            try:
                facts = json.loads(content)
                size, sha256 = facts["docs_bytes"], facts["docs_sha256"]
            except (ValueError, KeyError, TypeError, RecursionError):
                raise BeseError(
                    f"{sidecar.name} gives no docs_bytes and docs_sha256. Fetch it again, or go "
                    "without it with --no-check-counts."
                ) from None
            check_count(file.name, "bytes", file.size, size)
            check_count(file.name, "as its SHA-256", file.sha256 or sha256, sha256)

    def _documents(self, start: int) -> Iterator[tuple[Text, int]]:
        offset, limit = start, 6 * records.MAX_DOCUMENT_BYTES
        tidy = TidyLines(self._file.open(start), "text", self.workers)
        for document, size in tidy:
            self._read = offset = offset + size
            yield document, offset
        stream = tidy.rest()
        for number, line in enumerate(iter(lambda: stream.readline(limit), b""), tidy.lines + 1):
            try:
                if len(line) == limit:
                    raise records.too_large()
                text = None if line.isspace() else records.record_text(json.loads(line), ("text",))
            except (ValueError, RecursionError) as error:
                place = f"byte {offset:,}" if start else f"line {number}"
                raise BeseError(
                    f"{self._file.name}, {place}: not a JSON document ({error}). Fetch it again."
                ) from None
            self._read = offset = offset + len(line)
            if text is not None:
                yield text, offset

    def validation(self, scratch: Path) -> Iterator[Text]:
        found = 0
        for text, offset in islice(self._documents(0), OFFICIAL_VAL_DOCUMENTS):
            found, self._start = found + 1, offset
            yield text
        if found < OFFICIAL_VAL_DOCUMENTS:
            raise BeseError(
                f"{self._file.name} ends after {found:,} documents, and validation is the first "
                f"{OFFICIAL_VAL_DOCUMENTS:,}. Fetch it again."
            )

    def training(self, position: int) -> Iterator[tuple[Text, int]]:
        return self._documents(position or self._start)

    def share_read(self) -> float | None:
        return self._read / self._file.size


class DecodedShards(Corpus):
    """The text in the published shards. A position counts the training tokens before it."""

    normalized = True

    def __init__(self, repository: Repository, check_counts: bool) -> None:
        self._repository, model = repository, repository.require(MODEL)
        self._decoder = PieceDecoder(model.open().read(), model.name)
        self._val = list(published_shards(repository, "val"))
        first = next(published_shards(repository, "train"))
        self.description = f"fineweb10B_sp1024 of {repository.description}, decoded"
        tags = [(file.size, file.tag) for file in (model, *self._val, first)]
        self.identity = [SHARDS, tags, check_counts]
        if check_counts:
            tokens = sum(map(tokens_in, self._val))
            check_count(self._val[-1].name, "validation tokens", tokens, OFFICIAL_VAL_TOKENS)

    def _runs(self, files: Iterable[RemoteFile], skip: int) -> Iterator[np.ndarray]:
        for file in files:
            if skip >= tokens_in(file) > 0:
                skip -= tokens_in(file)
                continue
            stream = file.open(skip and SHARD_HEADER_BYTES + 2 * skip)
            header = shard_header(tokens_in(file))[:12]
            if file.size % 2 or not (skip or stream.read(SHARD_HEADER_BYTES).startswith(header)):
                raise BeseError(f"{file.name} is cut, or is not a shard. Fetch it again.")
            skip = 0
            while data := stream.read(1 << 20):
                run = np.frombuffer(data, "<u2")
                if run.max() >= len(self._decoder.pieces):
                    raise BeseError(f"{file.name} holds ids that its model lacks. Fetch it again.")
                yield run

    def _documents(self, runs: Iterator[np.ndarray], position: int) -> Iterator[tuple[str, int]]:
        bos_id = self._decoder.model.bos_id()
        for ids in split_documents(runs, bos_id):
            try:
                if ids[0] != bos_id:
                    raise ValueError("it does not start with BOS")
                text = self._decoder.text(ids).decode()
            except ValueError as error:
                raise BeseError(
                    f"{self._repository.name}/{SHARDS}: the document at token {position:,} is "
                    f"damaged ({error}). Fetch the shards again."
                ) from None
            position += len(ids)
            yield text, position

    def validation(self, scratch: Path) -> Iterator[str]:
        return (text for text, _ in self._documents(self._runs(self._val, 0), 0))

    def training(self, position: int) -> Iterator[tuple[str, int]]:
        files = published_shards(self._repository, "train")
        return self._documents(self._runs(files, position), position)
