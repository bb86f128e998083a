"""What every format shares: finding the text in a record, and checking a document."""

import json
import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from bese.errors import BeseError

MAX_DOCUMENT_BYTES = 128_000_000
DEFAULT_FIELD = "text"
CHAT_FIELD = "messages"  # read in its place where a record has no such field

FieldNames = str | Sequence[str] | None  # as a caller gives them
Fields = tuple[str, ...]

_KINDS = {type(None): "null", bool: "true or false", list: "a list", dict: "an object"}


class RecordError(BeseError):
    """A fault in one record. The reader that catches it adds the file and the line."""


@lru_cache(256)
def note(message: str) -> None:
    """Tell the user how a file was understood, once however often it is read."""
    logging.getLogger("bese").warning("note: %s", message)


def too_large() -> RecordError:
    return RecordError(
        f"the document is over the limit of {MAX_DOCUMENT_BYTES:,} bytes. "
        "Split it into smaller documents."
    )


def binary_file(name: str, line: int, kind: str = "it holds a NUL byte") -> BeseError:
    return BeseError(
        f"{name}, line {line}: this is a binary file ({kind}), not text. "
        "Export its text as .txt, .jsonl or .csv, or leave it out with a glob such as '*.txt'."
    )


def check_document(text: str) -> str:
    try:
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError as error:
        near = text[max(0, error.start - 20) : error.start]
        if text[error.start] == "\udcff":
            raise RecordError(
                f"the bytes after {near!r} are not valid UTF-8 or UTF-16. Save the file as UTF-8, "
                "for instance with `iconv -f WINDOWS-1252 -t UTF-8`."
            ) from None
        raise RecordError(
            f"{text[error.start]!a} after {near!r} is half of a surrogate pair, which UTF-8 "
            "cannot hold. Remove it, or restore the other half."
        ) from None
    if size > MAX_DOCUMENT_BYTES:
        raise too_large()
    return text


def as_fields(field: FieldNames) -> Fields:
    names = [field] if isinstance(field, str) else field or [DEFAULT_FIELD]
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise BeseError(f"field is {field!r:.60}. Give a field's name, or a list of names.")
    return tuple(names)


def join_fields(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def _plain(name: str) -> str:
    return name.replace("\ufeff", "").strip().casefold()


def find_field(names: Sequence[str], field: str) -> int | None:
    """The place of `field` among `names`. Case and outer spaces count only to break a tie."""
    places = [place for place, name in enumerate(names) if name == field] or [
        place for place, name in enumerate(names) if _plain(name) == _plain(field)
    ]
    if len(places) > 1:
        raise RecordError(f"{len(places)} fields are named {field!r}. Rename all but one.")
    return places[0] if places else None


def missing_field(names: Iterable[str], field: str) -> RecordError:
    found = ", ".join(repr(name[:40]) for name in list(names)[:12]) or "none"
    return RecordError(
        f"no field {field!r} (found: {found}). Name the field that holds the text with --field."
    )


def column_of(names: Sequence[str], field: str) -> str:
    """The one of `names` that holds `field`, where `a.b` is `b` inside `a`."""
    for wanted in (field, field.partition(".")[0], *[CHAT_FIELD] * (field == DEFAULT_FIELD)):
        if (place := find_field(names, wanted)) is not None:
            return names[place]
    raise missing_field(names, field)


def record_text(record: object, fields: Fields) -> str:
    """The document in a record: a string itself, or its fields in the order given."""
    if isinstance(record, dict):
        return check_document(join_fields(_field_text(record, field) for field in fields))
    return check_document(_text(record, "the record"))


def _field_text(record: dict[str, Any], field: str) -> str:
    name = field if field in record else column_of(list(record), field)
    value, inner = record[name], field.partition(".")[2]
    if inner and _plain(name) != _plain(field):
        if not isinstance(value, dict):
            raise missing_field(record, field)
        return _field_text(value, inner)
    if is_chat(value):
        return join_fields(_turn(message, number) for number, message in enumerate(value, 1))
    if field == DEFAULT_FIELD and _plain(name) == CHAT_FIELD:
        raise missing_field(record, field)
    return _text(value, f"the field {field!r}")


def is_chat(value: Any) -> bool:
    messages = value if isinstance(value, list) else []
    return any(isinstance(each, dict) and {"role", "content"} <= each.keys() for each in messages)


def _turn(message: Any, number: int) -> str:
    """`role: content`. Content may come in parts, and calls of tools follow it as JSON."""
    if not isinstance(message, dict):
        raise RecordError(f"message {number} has no role and content. Mend or remove it.")
    content, calls = message.get("content"), message.get("tool_calls")
    parts = content if isinstance(content, list) else [] if calls and not content else [content]
    parts = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
    parts += [json.dumps(calls, ensure_ascii=False, default=str)] if calls else []
    text = join_fields(_text(part, f"the content of message {number}") for part in parts)
    return f"{_text(message.get('role'), f'the role of message {number}')}: {text}"


def _text(value: object, subject: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, RecordError):
        raise value
    kind = "binary data" if isinstance(value, bytes) else _KINDS.get(type(value), repr(value)[:40])
    raise RecordError(
        f"{subject} is {kind}, not text. Mend or remove the record, or name another --field."
    )
