"""Reading small files of settings or facts, which an editor may have saved."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bese.errors import BeseError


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


def read_json_object(
    path: Path,
    remedy: str = "Use an intact copy.",
    from_pairs: Callable[[list[tuple[str, Any]]], dict[str, Any]] | None = None,
) -> dict[str, Any]:
    """`from_pairs` makes each object from its keys and values, in the place of `dict`."""
    text = read_text_file(path)
    try:
        content = json.loads(text, object_pairs_hook=from_pairs)
    except (ValueError, RecursionError) as error:
        raise BeseError(f"{path} is not valid JSON: {error}. {remedy}") from None
    if not isinstance(content, dict):
        raise BeseError(f"{path} does not hold a JSON object. {remedy}")
    return content
