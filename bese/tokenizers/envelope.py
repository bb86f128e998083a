"""What every tokenizer file of ours has: a format name, a version and a checksum."""

import json
import zlib
from typing import Any

from bese.errors import BeseError

FORMAT = "bese-tokenizer"
VERSION = 1


class Unsupported(BeseError):
    """A sound file that asks for something we do not do. Its message gives the fix."""


def seal(fields: dict[str, Any]) -> bytes:
    content = {"format": FORMAT, "version": VERSION, **fields}
    return _compact(content | {"crc32": _checksum(content)}, sort_keys=False) + b"\n"


def check_seal(content: dict[str, Any]) -> None:
    version = content["version"]
    if type(version) is int and version > VERSION:
        raise Unsupported(
            f"it has format version {version}, and this release knows {VERSION}. Upgrade bese."
        )
    if content["crc32"] != _checksum(content):
        raise BeseError("its checksum does not match")
    if version != VERSION:
        raise BeseError("its format version does not exist")


def _checksum(content: dict[str, Any]) -> str:
    """Over the values, so that an editor or git may change the layout and line ends."""
    values = {key: value for key, value in content.items() if key != "crc32"}
    return f"{zlib.crc32(_compact(values, sort_keys=True)):08x}"


def _compact(content: dict[str, Any], sort_keys: bool) -> bytes:
    return json.dumps(content, separators=(",", ":"), sort_keys=sort_keys).encode()
