"""Reading small files of settings or facts, which an editor may have saved."""

import json
import re
import tomllib
from collections.abc import Callable, ValuesView
from contextlib import suppress
from pathlib import Path
from typing import Any

from bese.errors import BeseError

MOST_DEPTH = 100
MOST_DOTS = 1000  # in a line of TOML, whose parser takes their square in time and memory


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    """`start` is a file's content, or at least its first 1,024 bytes, which hold any pointer."""
    pointer = rb"\W*version \S+git-lfs\S+\s+(ext-\S+ \S+\s+)*oid sha256:\w+\s+size \d+\s*"
    if len(start) < 1024 and re.fullmatch(pointer, start):
        raise BeseError(
            f"{name} is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`."
        )


def refuse_lfs_file(path: Path) -> None:
    with path.open("rb") as file:
        refuse_lfs_pointer(file.read(1024), path)


def decode_text(raw: bytes, errors: str = "strict") -> str:
    """As editors save it: UTF-8 with or without a byte-order mark, or UTF-16."""
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors)


def read_text_file(path: Path) -> str:
    refuse_lfs_pointer(raw := path.read_bytes(), path)
    try:
        return decode_text(raw)
    except UnicodeDecodeError as error:
        raise BeseError(f"{path}: byte {error.start} is not text. Save it as UTF-8.") from None


def shallow(parse: Callable[..., Any], text: str | bytes, **options: Any) -> Any:
    """What `parse` gives. Raises ValueError if that is nested deeply enough to trouble its user."""
    with suppress(RecursionError):
        level = [content := parse(text, **options)]
        for _ in range(MOST_DEPTH + 1):
            lists = [each.values() if isinstance(each, dict) else each for each in level]
            level = [x for each in lists if isinstance(each, list | ValuesView) for x in each]
        if not level:
            return content
    raise ValueError(f"it is nested over {MOST_DEPTH} deep")


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError."""
    if any(line.count(".") > MOST_DOTS for line in text.split("\n")):
        raise ValueError(f"a line has over {MOST_DOTS} dots")
    return shallow(tomllib.loads, text)


def conforms(value: Any, form: Any) -> bool:
    """Whether parsed JSON has this form. No number may be negative, or 2**53 or more.

    A form is a type, a dict of the keys that must be there, or a list of the form of all items.
    """
    if isinstance(form, dict):
        return type(value) is dict and all(conforms(value.get(key), form[key]) for key in form)
    if isinstance(form, list):
        return type(value) is list and all(conforms(each, *form) for each in value)
    if form in (int, float):
        return type(value) in (int, form) and 0 <= value < 2**53
    return type(value) is form


def read_json_object(
    path: Path,
    remedy: str = "Use an intact copy.",
    from_pairs: Callable[[list[tuple[str, Any]]], dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """`from_pairs` makes each object from its keys and values, in the place of `dict`."""
    text = read_text_file(path)
    try:
        content = shallow(json.loads, text, object_pairs_hook=from_pairs)
    except ValueError as error:
        raise BeseError(f"{path} is not valid JSON: {error}. {remedy}") from None
    if not isinstance(content, dict):
        raise BeseError(f"{path} does not hold a JSON object. {remedy}")
    return content
