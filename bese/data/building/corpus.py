"""Where the documents of a run come from, and the simplest such place: the user's own files."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from bese.data.building.holdout import HoldOut
from bese.data.documents import read_files, read_in_threads
from bese.data.reading.inputs import STDIN, display_name
from bese.data.reading.records import DEFAULT_FIELD, FieldNames, as_fields
from bese.errors import BeseError
from bese.tokenizers.texts import Text, to_utf8


class Corpus(ABC):
    """A document is a string, or the same in UTF-8."""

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


def _names(files: Sequence[Path]) -> str:
    names = [display_name(Path(path.name)) for path in files[:3]]
    return ", ".join(names) + (f" and {len(files) - 3:,} more" if len(files) > 3 else "")


def file_identity(files: Sequence[Path]) -> list[tuple[str, int, int]] | None:
    if any(path == STDIN or not path.is_file() for path in files):
        return None
    return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


class FileCorpus(Corpus):
    """Without validation files, `val_share` of the bytes is held out."""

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
        self._hold_out: HoldOut | None = None
        self._size = sum(path.stat().st_size for path in train if path.is_file())
        self._read = 0
        self._copy: Path | None = None
        self.has_training = bool(train)
        self.description = f"train: {_names(train) or 'none'}; val: " + (
            _names(val) or f"{100 * val_share:g}% of its bytes"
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
            yield from read_files(self._val, self._field)
            return
        if not self.identity and not self._copy:
            self._keep_copy(scratch / "input.jsonl")
        self._hold_out = self._hold_out or HoldOut(map(len, self._documents()), self._share)
        for index, text in enumerate(self._documents()):
            if held := self._hold_out.split(index, text)[1]:
                yield held

    def _keep_copy(self, path: Path) -> None:
        """Holding out takes three passes, and a pipe allows only one."""
        with path.open("w", encoding="utf-8") as file:
            for text in read_files(self._train, self._field):
                file.write(json.dumps({DEFAULT_FIELD: text}, ensure_ascii=False) + "\n")
        self._copy, self._size = path, path.stat().st_size

    def training(self, position: int) -> Iterator[tuple[Text, int]]:
        for index, text in islice(enumerate(self._documents()), position, None):
            kept = self._hold_out.split(index, text)[0] if self._hold_out else text
            if kept is not None:
                yield kept, index + 1

    def share_read(self) -> float | None:
        return min(1, self._read / self._size) if self._size else None
