"""What every format shares: finding the text field of a record, and checking a document."""

import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache

from bese.errors import BeseError

MAX_DOCUMENT_BYTES = 128_000_000
DEFAULT_FIELD = "text"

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


def record_text(record: object, field: str) -> str:
    """The document in a record: a string itself, or its field, where `a.b` is `b` inside `a`."""
    value = record
    if isinstance(record, dict):
        value = record[field] if field in record else _nested(record, field)
    if isinstance(value, str):
        return check_document(value)
    if isinstance(value, RecordError):
        raise value
    kind = "binary data" if isinstance(value, bytes) else _KINDS.get(type(value), repr(value)[:40])
    subject = f"the field {field!r}" if isinstance(record, dict) else "the record"
    raise RecordError(
        f"{subject} is {kind}, not text. Mend or remove the record, or name another --field."
    )


def _nested(record: dict[str, object], field: str) -> object:
    names = list(record)
    if (place := find_field(names, field)) is not None:
        return record[names[place]]
    outer, _, inner = field.partition(".")
    if inner and (place := find_field(names, outer)) is not None:
        value = record[names[place]]
        if isinstance(value, dict):
            return _nested(value, inner)
    raise missing_field(names, field)
