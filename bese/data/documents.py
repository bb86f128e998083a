"""The one place that reads users' text."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import TextIO, TypeVar

from bese.data.reading import records
from bese.data.reading.inputs import (
    HEAD_BYTES,
    as_text,
    detect_encoding,
    display_name,
    expand_inputs,
    format_by_name,
    open_input,
)
from bese.data.reading.json_text import read_json, read_json_lines
from bese.data.reading.records import FieldNames, Fields, RecordError, as_fields, check_document
from bese.data.reading.tables import read_delimited, read_parquet
from bese.errors import BeseError

Document = TypeVar("Document")

_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or an office document",
    b"%PDF-": "a PDF file",
    (20240520).to_bytes(4, "little"): "a shard of tokens",
}


def read_documents(inputs: Sequence[str | Path], field: FieldNames = None) -> Iterator[str]:
    """The documents in files, folders, globs and `-` (standard input), streamed in order.

    A plain text file is one document. A table or a JSON file has one in each record's `field`,
    by default `text` or else a chat's `messages`. Several fields are joined by line breaks.
    Whatever cannot be read as it was meant raises BeseError.
    """
    return read_files(expand_inputs(inputs), field)


def read_files(
    files: Sequence[Path], field: FieldNames = None, advance: Callable[[int], None] | None = None
) -> Iterator[str]:
    """`read_documents` for inputs already expanded. `advance` is told of the bytes read."""
    return _read_files(files, field, advance, read_json_lines)


def read_in_threads(
    files: Sequence[Path], field: FieldNames, workers: int, advance: Callable[[int], None] | None
) -> Iterator[str | bytes]:
    """`read_files` for bulk work: JSON lines are parsed in threads, and may come as UTF-8."""
    from bese.data.reading.json_blocks import read_json_blocks

    return _read_files(files, field, advance, partial(read_json_blocks, workers=workers))


def _read_files(
    files: Sequence[Path],
    field: FieldNames,
    advance: Callable[[int], None] | None,
    read_lines: Callable[[bytes, BufferedReader, str, Fields], Iterator[Document]],
) -> Iterator[str | Document]:
    found = False
    for path in files:
        for document in _read_file(path, field, advance, read_lines):
            found = True
            yield document
    if not found:
        names = ", ".join(map(display_name, files[:5])) or "the input"
        raise BeseError(f"{names}: no documents. Name a file that holds some text.")


def _read_file(
    path: Path,
    field: FieldNames,
    advance: Callable[[int], None] | None,
    read_lines: Callable[[bytes, BufferedReader, str, Fields], Iterator[Document]],
) -> Iterator[str | Document]:
    name, fields = display_name(path), as_fields(field)
    with open_input(path, advance) as (head, stream):
        kind = _format(path, head, fields[0] if field else None)
        if kind == "parquet":
            yield from _read_parquet(path, stream, fields, advance)
            return
        _refuse_binary(name, head)
        if kind == "jsonl":
            yield from read_lines(head, stream, name, fields)
            return
        text = as_text(head, stream, keep_utf8_mark=kind == "code")
        if kind == "json":
            yield from read_json(text, name, fields)
        elif kind in ("csv", "tsv"):
            yield from read_delimited(text, name, fields, "," if kind == "csv" else "\t")
        else:
            if re.match(rb'\s*\{".*\}\r?\n\{"', head):
                records.note(
                    f"{name} is read as one plain document. For JSON lines, name it .jsonl."
                )
            yield _read_plain(text, name)


def _format(path: Path, head: bytes, field: str | None) -> str:
    """By the name's suffix. A pipe has none, so there the content decides."""
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if kind := format_by_name(path):
        return kind
    start = head.decode(detect_encoding(head), "replace").lstrip()
    if re.match(r'\{\s*"|\[\s*[{"]', start):
        try:
            json.JSONDecoder().raw_decode(start)
            return "json"
        except (ValueError, RecursionError):
            if field is not None or len(head) == HEAD_BYTES or start.startswith("{"):
                return "json"
    # A field asks for a table, but the same --field may be meant for other inputs than this.
    names = re.split(r'[",;\t|\r\n]+', start.partition("\n")[0].casefold())
    return "csv" if field and field.casefold() in names else "text"


def _refuse_binary(name: str, head: bytes) -> None:
    kind = next((kind for start, kind in _SIGNATURES.items() if head.startswith(start)), None)
    text = head.decode(detect_encoding(head), "replace")
    strange = len(re.findall("[\x01-\x07\x0e-\x19\x1c-\x1f]", text))
    if kind or "\0" in text or ("\ufffd" in text and strange > len(text) // 50 + 1):
        line = text.count("\n", 0, max(0, text.find("\0"))) + 1
        raise records.binary_file(name, line, kind or "it holds NUL or control bytes")


def _read_plain(stream: TextIO, name: str) -> str:
    parts, size = [], 0
    while part := stream.read(1 << 20):
        parts.append(part)
        size += len(part)
        if size > records.MAX_DOCUMENT_BYTES:
            raise BeseError(f"{name}: {records.too_large()} A plain text file is one document.")
    text = "".join(parts)
    if "\0" in text:
        raise records.binary_file(name, text.count("\n", 0, text.index("\0")) + 1)
    try:
        return check_document(text)
    except RecordError as error:
        line = text.count("\n", 0, max(0, text.find("\udcff"))) + 1
        raise BeseError(f"{name}, line {line}: {error}") from None


def _read_parquet(
    path: Path, stream: BufferedReader, fields: Fields, advance: Callable[[int], None] | None
) -> Iterator[str]:
    """Parquet keeps its index at the end, so a pipe or a compressed file is copied first."""
    if path.suffix.lower() == ".parquet" and path.is_file():
        with path.open("rb") as file:
            if file.read(4) == b"PAR1":
                yield from read_parquet(file, str(path), fields)
                if advance:
                    advance(max(0, path.stat().st_size - HEAD_BYTES))
                return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        yield from read_parquet(copy, display_name(path), fields)
