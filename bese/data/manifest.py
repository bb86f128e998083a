"""Reading manifest.json, the record of what a folder of shards holds."""

import hashlib
import json
from pathlib import Path
from typing import Any

from bese.data.shards import SHARD_REMEDY
from bese.errors import BeseError
from bese.text_files import read_json_object, refuse_lfs_pointer

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = "bese-shards"
MANIFEST_VERSION = 1
UNFINISHED_NAME = ".unfinished"


def json_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def framed_text(text: bytes) -> bytes:
    """A document as it enters the digest of the validation text."""
    return len(text).to_bytes(8, "little") + text


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """The folder's manifest. None if it has none, or one of another program."""
    path = folder / MANIFEST_NAME
    if not path.exists():
        return None
    refuse_lfs_pointer(path.read_bytes(), path)
    damaged = BeseError(f"{path} is damaged or was edited. {SHARD_REMEDY}")
    try:
        manifest = read_json_object(path)
        if manifest.get("format") != MANIFEST_FORMAT and "checksum" not in manifest:
            return None
        newer = manifest["version"] > MANIFEST_VERSION
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if newer:
        raise BeseError(f"{path} has format version {manifest['version']}. Upgrade bese.")
    if manifest.pop("checksum", None) != json_sha256(manifest):
        raise damaged
    return manifest
