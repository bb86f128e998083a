"""Documents from JSON lines, or from one JSON array, without holding the file in memory."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain

import orjson

from bese.data.reading import records
from bese.data.reading.inputs import ChunkReader, as_text
from bese.data.reading.records import (
    CHAT_FIELD,
    DEFAULT_FIELD,
    Fields,
    RecordError,
    find_field,
    is_chat,
    record_text,
)
from bese.errors import BeseError

_CHUNK = 1 << 16
LONGEST_TIDY_LINE = 1 << 24
# Files joined with `cat` keep their byte-order marks, and DOS ends a file with Ctrl-Z.
_GAP = re.compile("[ \t\r\n\ufeff\x1a]*")


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A repeated key would lose a value. It is a fault only if that key is asked for."""
    record = dict(pairs)
    if len(record) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                record[key] = RecordError(f"the record has the key {key!r} twice. Keep one.")
            seen.add(key)
    return record


class InvalidJson(RecordError):
    cut_short = False  # the text ended inside the value


class JsonValues:
    """A window that moves over the text, and parses one value at a time."""

    def __init__(self, stream: io.TextIOWrapper, lines_before: int = 0) -> None:
        stream.reconfigure(newline=None)  # a line end in JSON is never inside a text
        self._stream = stream
        self._decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode
        self._text = ""
        self._start = self._end = 0
        self._lines_before = lines_before

    def line(self, position: int | None = None) -> int:
        """The line on which the latest value starts, or that of a position in the window."""
        end = self._start if position is None else position
        return self._lines_before + self._text.count("\n", 0, end) + 1

    def _extend(self) -> bool:
        held = len(self._text) - self._start
        # JSON may spell one byte as six characters.
        if held > 6 * records.MAX_DOCUMENT_BYTES + _CHUNK:
            raise records.too_large()
        more = self._stream.read(max(_CHUNK, held))
        if more:
            self._lines_before = self.line() - 1
            self._text = self._text[self._start :] + more
            self._start = self._end = 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._start = self._end = _GAP.match(self._text, self._end).end()  # type: ignore[union-attr]
            if self._start < len(self._text) or not self._extend():
                return self._text[self._start : self._start + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._end += found
        return found

    def value(self) -> object:
        self.peek()
        while True:
            try:
                value, self._end = self._decode(self._text, self._start)
                return value
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut and self._extend()):
                    raise self._invalid(error) from None
            except (RecursionError, ValueError) as error:
                raise InvalidJson(f"the record cannot be parsed ({error}). Remove it.") from None

    def _invalid(self, error: json.JSONDecodeError) -> InvalidJson:
        found = self._text[error.pos : error.pos + 30]
        where = f"{found!r} on line {self.line(error.pos)}" if found else "the end of the file"
        invalid = InvalidJson(
            f"not valid JSON: {error.msg.removesuffix(' at').lower()} at {where}. "
            "Mend the record; if the file is plain text, name it .txt."
        )
        invalid.cut_short = not found
        return invalid


def _array(values: JsonValues) -> Iterator[object]:
    if not values.skip("]"):
        yield values.value()
        while values.skip(",") and values.peek() != "]":
            yield values.value()
        if not values.skip("]"):
            raise RecordError("not valid JSON: a comma or the closing ] is missing. Mend the file.")
    if values.peek():
        raise RecordError(
            "more follows the file's JSON array. Use one array, or one object a line."
        )


def _wrapped(record: object, field: str) -> list[object]:
    """The records in an export such as {"data": [{"text": ...}, ...]}; none for other values."""
    if not isinstance(record, dict) or find_field(list(record), field) is not None:
        return []
    if field == DEFAULT_FIELD and is_chat(record.get(CHAT_FIELD)):
        return []
    lists = [
        value
        for value in record.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    return lists[0] if len(lists) == 1 else []


def _escapes_of(field: str) -> re.Pattern[bytes]:
    """Any other spelling of the key than the usual one holds one of these."""
    units = field.encode("utf-16-be", "surrogatepass").hex("|", 2)
    return re.compile((rf"\\u(?i:{units})" + r"|\\/" * ("/" in field)).encode())


def read_json_lines(
    head: bytes, stream: io.BufferedReader, name: str, fields: Fields, done: int = 0
) -> Iterator[str]:
    """orjson takes tidy lines for one field. From any other on, `read_json` reads or explains.

    `done` lines of the file have been read already.
    """
    field, line = fields[0], b""
    key, begun = json.dumps(field, ensure_ascii=False).encode(errors="replace"), done > 0
    respelt = _escapes_of(field)
    longest = min(LONGEST_TIDY_LINE, records.MAX_DOCUMENT_BYTES)
    while len(fields) == 1 and (line := stream.readline(longest)):
        if begun and line in (b"\n", b"\r\n"):
            done += 1
            continue
        try:
            text = orjson.loads(line)[field]
        except (ValueError, KeyError, TypeError):
            break
        if type(text) is not str or line.count(key) != 1 or not line.endswith(b"\n"):
            break
        if respelt.search(line):  # the key may come again, and orjson would keep its last value
            break
        done, begun = done + 1, True
        yield text
    rest = io.BufferedReader(ChunkReader(chain([line], iter(lambda: stream.read(1 << 20), b""))))
    yield from read_json(as_text(head, rest), name, fields, lines=True, lines_before=done)


def read_json(
    stream: io.TextIOWrapper,
    name: str,
    fields: Fields,
    *,
    lines: bool = False,
    lines_before: int = 0,
) -> Iterator[str]:
    """With `lines`, each top-level object is a record, and never a wrapper of records."""
    values, item = JsonValues(stream, lines_before), ""
    try:
        if not lines_before and values.skip("["):
            for number, record in enumerate(_array(values), 1):
                item = f", record {number}"
                yield record_text(record, fields)
                item = ""
            return
        while values.peek():
            record = values.value()
            inner = [] if lines else _wrapped(record, fields[0])
            if not inner:
                yield record_text(record, fields)
            elif values.peek():
                raise records.missing_field(record, fields[0])  # type: ignore[arg-type]
            for number, record in enumerate(inner, 1):
                item = f", record {number}"
                yield record_text(record, fields)
            lines = True
    except RecordError as error:
        raise BeseError(f"{name}, line {values.line()}{item}: {error}") from None
