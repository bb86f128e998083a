"""`bese prepare`: shards from a user's own files, with validation held out if none is named."""

import json
import math
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from bese.data.builder import BuildOptions, Corpus, ShardSettings, build_shards
from bese.data.documents import read_files, read_in_threads
from bese.data.inputs import STDIN, display_name, expand_inputs
from bese.data.official import OFFICIAL_SHARD_TOKENS
from bese.data.output import REQUEST_NAME, Report, output_files
from bese.data.records import DEFAULT_FIELD, FieldNames, as_fields
from bese.errors import BeseError
from bese.tokenizers.base import Text, Tokenizer, to_utf8

SLACK = 0.25  # whole documents may miss the share for validation by this part of it
LONG = 1024  # bytes. A shorter document is cut only if it is the only one.

# From a document's index and text: what training gets of it, and what validation gets.
Split = Callable[[int, bytes], tuple[bytes | None, bytes | None]]


def prepare(
    tokenizer: Tokenizer,
    train: Sequence[str | Path],
    val: Sequence[str | Path],
    out: Path,
    *,
    normalization: str = "none",
    field: FieldNames = None,
    val_share: float = 0.01,
    leak_check: bool = True,
    quality_filter: bool = False,
    easy_to_hard: bool = False,
    train_tokens: int | None = None,
    shard_tokens: int = OFFICIAL_SHARD_TOKENS,
    tokenizer_file_sha256: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Report:
    """Write shards and their manifest to `out`. With no `val`, hold out `val_share` of the bytes.

    The same call again resumes a run that was cut off, and leaves a finished one as it is. Other
    data in `out` is replaced only with `overwrite`, and only once the new data is complete.
    """
    out = Path(out)
    settings = ShardSettings(
        normalization,
        leak_check,
        quality_filter,
        easy_to_hard,
        train_tokens,
        shard_tokens,
        tokenizer_file_sha256,
    )
    # `out` may lie inside a folder of inputs.
    ours = {path.resolve() for path in output_files(out) if (out / REQUEST_NAME).exists()}
    corpus = FileCorpus(expand_inputs(train, ours), expand_inputs(val, ours), field, val_share)
    options = BuildOptions(workers, overwrite, progress)
    return build_shards(corpus, tokenizer, out, settings, options)


class FileCorpus(Corpus):
    """With no validation files, `val_share` of the bytes is held out. A position counts texts."""

    def __init__(
        self, train: Sequence[Path], val: Sequence[Path], field: FieldNames, val_share: float
    ) -> None:
        if not train and not val:
            raise BeseError("no documents. Name some files with --train.")
        if STDIN in train and STDIN in val:
            raise BeseError("standard input can be read only once. Name a file for --val.")
        if not 0 < val_share < 1:
            raise BeseError(f"--val-share is {val_share}. Give a share between 0 and 1.")
        self._train, self._val, self._field = train, val, field
        self._share = 0 if val else val_share
        self._split: Split | None = None
        self._size = sum(path.stat().st_size for path in train if path.is_file())
        self._read = 0
        self._copy: Path | None = None
        self.has_training = bool(train)
        self.description = f"train: {file_names(train) or 'none'}; val: " + (
            file_names(val) or f"{100 * val_share:g}% of its bytes"
        )
        files = file_identity([*train, *val])
        self.identity = files and [files, len(train), field and as_fields(field), self._share]

    def _advance(self, size: int) -> None:
        self._read += size

    def _documents(self) -> Iterator[bytes]:
        self._read = 0
        files, field = ([self._copy], None) if self._copy else (self._train, self._field)
        return map(to_utf8, read_in_threads(files, field, self.workers, self._advance))

    def validation(self, scratch: Path) -> Iterator[Text]:
        if self._val:
            yield from read_in_threads(self._val, self._field, self.workers)
            return
        if not self.identity and not self._copy:
            self._keep_copy(scratch / "input.jsonl")
        self._split = self._split or self._hold_out()
        for index, text in enumerate(self._documents()):
            if held := self._split(index, text)[1]:
                yield held

    def _hold_out(self) -> Split:
        return HoldOut(map(len, self._documents()), self._share).split

    def _keep_copy(self, path: Path) -> None:
        """Holding out takes three passes, and a pipe allows only one."""
        with path.open("w", encoding="utf-8") as file:
            for text in read_files(self._train, self._field):
                file.write(json.dumps({DEFAULT_FIELD: text}, ensure_ascii=False) + "\n")
        self._copy, self._size = path, path.stat().st_size

    def training(self, position: int) -> Iterator[tuple[Text, int]]:
        for index, text in islice(enumerate(self._documents()), position, None):
            kept = self._split(index, text)[0] if self._split else text
            if kept is not None:
                yield kept, index + 1

    def share_read(self) -> float | None:
        return min(1, self._read / self._size) if self._size else None


def file_names(files: Sequence[Path]) -> str:
    names = [display_name(Path(path.name)) for path in files[:3]]
    return ", ".join(names) + (f" and {len(files) - 3:,} more" if len(files) > 3 else "")


def file_identity(files: Sequence[Path]) -> list[tuple[str, int, int]] | None:
    """Each file's path, size and time. None if one is a pipe, which may hold anything."""
    if any(path == STDIN or not path.is_file() for path in files):
        return None
    return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


class HoldOut:
    """Whole documents at even steps. If those are too few, also the end of the longest one."""

    def __init__(self, document_sizes: Iterable[int], share: float) -> None:
        sizes = array("q", document_sizes)
        target = share * sum(sizes)
        # Longer documents have no part in the steps, so that a note beside a book is trained on.
        largest = (1 + SLACK) * target
        most = (1 + SLACK) * share * sum(size for size in sizes if size <= largest)
        self._whole: set[int] = set()
        held = seen = 0
        # A document is taken whenever validation has fallen behind its share of the bytes so far.
        for index, size in enumerate(sizes):
            if size and held <= share * seen and held + size <= most:
                self._whole.add(index)
                held += size
            seen += size * (size <= largest)
        self._cut, self._cut_bytes = -1, max(1, round(target - held))
        if held < (1 - SLACK) * target:
            left = [index for index, size in enumerate(sizes) if size and index not in self._whole]
            longest = max(left, key=sizes.__getitem__)
            if sizes[longest] >= LONG or (len(left) == 1 and not held):
                self._cut = longest
            elif held < target / 2 and len(left) > 1:
                misses = {index: abs(math.log((held + sizes[index]) / target)) for index in left}
                self._whole.add(min(left, key=misses.__getitem__))

    def split(self, index: int, text: bytes) -> tuple[bytes | None, bytes | None]:
        """What training gets of a document in UTF-8, and what validation gets."""
        if index == self._cut and (place := cut_place(text, self._cut_bytes)):
            return text[:place], text[place:]
        return (None, text) if index in self._whole else (text, None)


def cut_place(text: bytes, size: int) -> int:
    """About `size` bytes before the end: after a line, or else a word, or else a character."""
    end = len(text.rstrip())
    size = min(size, end - 1)
    first, last = max(0, end - size - max(size, LONG)), end - (size + 1) // 2
    for boundary in (rb"\n", rb"\s", rb"(?s).(?=[^\x80-\xbf])"):
        if places := [found.end() for found in re.compile(boundary).finditer(text, first, last)]:
            return min(places, key=lambda place: abs(end - size - place))
    return 0
