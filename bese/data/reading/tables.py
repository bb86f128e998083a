"""Documents from the columns of a CSV, TSV or Parquet table."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any, TextIO

from bese.data.reading import records
from bese.data.reading.records import (
    Fields,
    RecordError,
    check_document,
    column_of,
    find_field,
    join_fields,
    missing_field,
    record_text,
)
from bese.errors import BeseError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50


def _lines(stream: TextIO, name: str) -> Iterator[str]:
    # A quoted cell doubles its quotes.
    limit = 2 * records.MAX_DOCUMENT_BYTES + (1 << 16)
    for number, line in enumerate(iter(lambda: stream.readline(limit), ""), 1):
        if "\0" in line:
            raise records.binary_file(name, number)
        if len(line) == limit:
            raise records.too_large()
        if line != "\x1a":
            yield line


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]  # up to the last named column
    columns: list[int]

    @property
    def width(self) -> int:
        return len(self.names)

    def is_repeated_in(self, row: list[str]) -> bool:
        """As it is in files joined with `cat`. With one column, the row may as well be text."""
        return (
            self.width > 1
            and len(row) >= self.width
            and all(
                cell.lstrip("\ufeff").strip(' "') == name.strip()
                for cell, name in zip(row, self.names, strict=False)
            )
        )


def _is_data(cells: list[str], above: list[list[str]]) -> bool:
    """Whether a line that holds the field's name is a row of a table that began above it."""
    as_wide = [_filled(row) >= _filled(cells) for row in above]
    numeric = any(re.fullmatch(r"\s*-?[\d.]+\s*", cell) for cell in cells)
    return as_wide[-2:] == [True, True] or (as_wide[-1:] == [True] and numeric)


def _find_header(top: list[str], name: str, fields: Fields, usual: str) -> _Header:
    lacking = None  # the first line with only some of the fields, its cells, and one that it lacks
    for place, line in enumerate(top):
        for delimiter in usual + _DELIMITERS:
            cells = _cells(line, delimiter)
            try:
                found = [find_field(cells, field) for field in fields]
            except RecordError as error:
                raise BeseError(f"{name}, line {place + 1}: {error}") from None
            above = [_cells(text, delimiter) for text in top[max(0, place - 2) : place]]
            columns = [column for column in found if column is not None]
            if columns and not _is_data(cells, above):
                if None in found:
                    lacking = lacking or (place, cells, fields[found.index(None)])
                    continue
                if any(text.strip(f" \t\r\n{delimiter}") for text in top[:place]):
                    records.note(f"{name}, line {place + 1}: the header; above it is a title.")
                while len(cells) > max(columns) + 1 and not cells[-1].strip():
                    cells.pop()
                return _Header(place + 1, delimiter, cells, columns)
    place = next(place for place, line in enumerate(top) if line.strip())
    names = max((_cells(top[place], delimiter) for delimiter in _DELIMITERS), key=len)
    place, names, field = lacking or (place, names, fields[0])
    raise BeseError(f"{name}, line {place + 1}: {missing_field(names, field)}")


def _texts(row: list[str], header: _Header) -> list[str]:
    """The cells that hold a row's text. A blank row has none."""
    if not _filled(row) and (header.width > 1 or row != [""]):
        return []
    if len(row) < header.width or _filled(row[header.width :]):
        raise RecordError(
            f"the row has {len(row)} cell{'s' * (len(row) > 1)} and the header names "
            f"{header.width}. Fill the row, or put quotes round text with {header.delimiter!r}."
        )
    return [row[column] for column in header.columns]


def read_delimited(stream: TextIO, name: str, fields: Fields, usual: str) -> Iterator[str]:
    """`usual` is the delimiter that the file's name suggests. The header has the last word."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_DOCUMENT_BYTES))
    line, told = 1, set()

    def tell_once(note: str) -> None:
        if note not in told:
            records.note(f"{name}, line {line}: {note}, here and below.")
            told.add(note)

    try:
        lines, top = _lines(stream, name), list[str]()
        for text in lines:
            top.append(text)
            if text.strip():
                break
        else:
            return
        top += islice(lines, _HEADER_WITHIN)
        header = _find_header(top, name, fields, usual)
        # Spreadsheets keep LF inside cells. CRLF everywhere means that the file was converted.
        converted = all(text.endswith("\r\n") for text in top[:-1])
        rows = csv.reader(
            chain(top[header.line :], lines),
            delimiter=header.delimiter,
            strict=True,
            skipinitialspace=f"{header.delimiter} " in top[header.line - 1],
        )
        line = header.line + 1
        for row in rows:
            if header.is_repeated_in(row):
                tell_once("a row that repeats the header is skipped")
            elif cells := _texts(row, header):
                converted = converted and all(c.count("\n") == c.count("\r\n") for c in cells)
                text = join_fields(cells)
                if converted and "\r\n" in text:
                    text = text.replace("\r\n", "\n")
                    tell_once("CRLF inside cells is read as LF")
                if not text:
                    tell_once("an empty cell is read as an empty document")
                if header.delimiter == "\t" and any("\t" in c and "\n" in c for c in cells):
                    # Many programs write TSV with no quoting, where a quote is only text.
                    tell_once("lines with tabs between quotes are read as one cell, not as rows")
                yield check_document(text)
            line = header.line + 1 + rows.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise BeseError(f"{name}, line {line}: {records.too_large()}") from None
        raise BeseError(
            f"{name}, line {line}: a quote is not closed, or text follows it ({error}). "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None
    except RecordError as error:
        raise BeseError(f"{name}, line {line}: {error}") from None


def read_parquet(file: IO[bytes], name: str, fields: Fields) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    row = 0
    try:
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        names = list(dict.fromkeys(column_of(table.schema_arrow.names, each) for each in fields))
        for batch in table.iter_batches(256, columns=names, use_threads=False):
            for values in zip(*map(batch.column, names), strict=True):
                row += 1
                yield record_text(dict(zip(names, map(_python_value, values), strict=True)), fields)
    except RecordError as error:
        raise BeseError(f"{name}{f', row {row}' if row else ''}: {error}") from None
    except (pyarrow.ArrowException, OSError) as error:
        raise BeseError(
            f"{name}: not a whole Parquet file ({str(error).strip()}). Copy or export it again."
        ) from None


def _python_value(value: Any) -> object:
    """Some writers store text as bytes without saying that it is text."""
    try:
        plain = value.as_py()
        return plain.decode() if isinstance(plain, bytes) else plain
    except UnicodeDecodeError:
        raise RecordError("the value is not valid UTF-8. Export the column as text.") from None
