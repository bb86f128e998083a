"""Streaming the texts of a corpus of code, with a counted reason for each one left out."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from bese.cute.config import Config
from bese.cute.credentials import find_secret
from bese.cute.ignored import Ignored
from bese.cute.licences import LicenceFilter
from bese.data.documents import read_files
from bese.data.reading.inputs import STDIN, detect_encoding, format_by_name, match_input, open_input
from bese.data.reading.records import note
from bese.errors import BeseError
from bese.files import real_path

DATA_SETS = ("jsonl", "parquet")
TABLES = ("json", "csv", "tsv")  # in a folder of code these are source files


class Source(NamedTuple):
    name: str  # relative to the folder that was named
    data: bytes  # UTF-8
    digest: bytes


class _File(NamedTuple):
    path: Path
    top: Path  # the folder that was named, or the part of a glob before its first wildcard
    named: bool  # not found by walking
    typed: bool = False  # nor by a glob

    @property
    def name(self) -> str:
        relative = self.path.relative_to(self.top).as_posix()
        return os.fsencode(relative).decode(errors="backslashreplace")

    @property
    def folders(self) -> list[Path]:
        return [self.top / folder for folder in self.path.relative_to(self.top).parents]


class Sources:
    """Iterate once. The order is that of the names, so it is the same on every machine."""

    def __init__(self, inputs: Sequence[str], config: Config, output: Path) -> None:
        self.label = ", ".join(inputs)
        self.skipped: Counter[str] = Counter()
        self.roots = [_root(name, path) for name in inputs for path in match_input(name)]
        self._config, self._output = config, real_path(output)
        self._ignored = Ignored()
        self._licences = LicenceFilter(config.licences) if config.licences else None
        self._entered: set[Path] = set()
        self._seen: set[bytes] = set()

    def __iter__(self) -> Iterator[Source]:
        for file in (file for root in self.roots for file in self._walk(root)):
            if kind := find_secret(file.name.encode()):
                self.skipped[f"secret: {kind}"] += 1
                continue
            for data in self._read(file):
                source = Source(file.name, data, hashlib.sha256(data).digest())
                if reason := self._objection(source, file):
                    self.skipped[reason] += 1
                else:
                    self._seen.add(source.digest)
                    yield source

    def _walk(self, root: _File) -> Iterator[_File]:
        waiting = [root]
        while waiting:
            path, top, named, _ = file = waiting.pop()
            if not named and path.name.startswith("."):
                self.skipped["hidden"] += 1
            elif not file.typed and self._ignored.covers(path, top):
                self.skipped["ignored by git"] += 1
            elif os.path.isdir(path) and path != STDIN:  # noqa: PTH112 (Path's can raise)
                waiting += [_File(child, top, False) for child in self._children(path, named)[::-1]]
            elif self._is_whole_corpus(file) or path == STDIN or os.path.isfile(path):  # noqa: PTH113
                yield file
            else:
                broken = os.path.islink(path)  # noqa: PTH114
                self.skipped["broken link or link loop" if broken else "not a file"] += 1

    def _is_whole_corpus(self, file: _File) -> bool:
        return file.named and len(self.roots) == 1

    def _children(self, path: Path, named: bool) -> list[Path]:
        real = path.resolve()
        if real in self._entered:
            self.skipped["link loop or repeated folder"] += 1
        elif real != self._output:
            self._entered.add(real)
            try:
                return sorted(path.iterdir())
            except OSError as error:
                if named:
                    raise BeseError(f"cannot read {path}: {error.strerror}.") from None
                self.skipped["unreadable"] += 1
        return []

    def _read(self, file: _File) -> Iterator[bytes]:
        """A data set that breaks off is an error. A file with no first record may be none."""
        kind = format_by_name(file.path)
        records = None
        if kind in DATA_SETS or (file.named and (kind in TABLES or file.path == STDIN)):
            records = map(str.encode, read_files([file.path], self._config.field))
        try:
            first = next(records) if records else self._read_whole(file.path)
        except BeseError:
            if self._is_whole_corpus(file) or (file.named and kind not in TABLES):
                raise
            if records and kind in TABLES:
                yield from self._read(file._replace(named=False))
            else:
                note(f"cannot read {str(file.path)!r}. Give it as the corpus to see why.")
                self.skipped["unreadable"] += 1
            return
        yield first
        yield from records or ()

    def _read_whole(self, path: Path) -> bytes:
        """Enough of it to tell that it is too large, also in UTF-32."""
        with open_input(path) as (head, stream):
            data = stream.read(4 * self._config.max_file_bytes + 8)
        if (encoding := detect_encoding(head)) != "utf-8-sig":
            with suppress(UnicodeDecodeError):
                return data.decode(encoding).encode()
        return data

    def _objection(self, source: Source, file: _File) -> str | None:
        if not source.data:
            return "empty"
        if b"\0" in source.data:
            return "binary"
        if len(source.data) > self._config.max_file_bytes:
            return "too large"
        try:
            text = source.data.decode()
        except UnicodeDecodeError:
            return "not UTF-8"
        if source.digest in self._seen:
            return "duplicate"
        if kind := find_secret(source.data):
            return f"secret: {kind}"
        return self._licences.objection(text, file.folders) if self._licences else None


def _root(name: str, match: Path) -> _File:
    given = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if match == given:
        top = match if os.path.isdir(match) else match.parent  # noqa: PTH112
        return _File(match, top, named=True, typed=True)
    fixed = takewhile(lambda part: not re.search(r"[*?[]", part), given.parts)
    return _File(match, Path(*fixed), True)
