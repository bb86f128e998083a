"""Reading manifest.json, the record of what a folder of shards holds."""

import hashlib
import json
from base64 import b64decode
from pathlib import Path
from typing import Any

from bese.data.shards import SHARD_REMEDY
from bese.errors import BeseError
from bese.text_files import conforms, read_json_object, refuse_lfs_pointer

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = "bese-shards"
MANIFEST_VERSION = 1
# Version 1 held out a share of the documents, and its leak check knew only whole documents.
PREPARE_VERSION = 2
UNFINISHED_NAME = ".unfinished"
SPLIT_FORM = {"shards": [{"name": str, "tokens": int, "documents": int}]}
MANIFEST_FORM = {
    "source": str,
    "normalization": str,
    "tokenizer": {"kind": str, "sha256": str, "base64": str, "bos_id": int, "token_bytes": [int]},
    "train": SPLIT_FORM,
    "val": SPLIT_FORM | {"lossless": bool, "text_sha256": str, "documents": int, "bytes": int},
}


def json_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def sealed_manifest(content: dict[str, Any]) -> dict[str, Any]:
    manifest = {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION, **content}
    return manifest | {"checksum": json_sha256(manifest)}


def shards_fingerprint(manifest: dict[str, Any], marks: list[Any]) -> str:
    """`marks` tell each shard from others: the training shards, then those of validation."""
    return json_sha256([manifest["tokenizer"]["sha256"], manifest["val"]["text_sha256"], marks])


def framed_text(text: bytes) -> bytes:
    """A document as it enters the digest of the validation text."""
    return len(text).to_bytes(8, "little") + text


def is_whole(manifest: dict[str, Any]) -> bool:
    """Whether it has all that its readers take from it."""
    if not conforms(manifest, MANIFEST_FORM):
        return False
    tokenizer, val = manifest["tokenizer"], manifest["val"]
    same = hashlib.sha256(b64decode(tokenizer["base64"])).hexdigest() == tokenizer["sha256"]
    scorable = val["bytes"] > 0 and sum(shard["tokens"] for shard in val["shards"]) > 1
    return same and scorable and tokenizer["bos_id"] < len(tokenizer["token_bytes"])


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
        intact = newer or (manifest.pop("checksum") == json_sha256(manifest) and is_whole(manifest))
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if newer:
        raise BeseError(f"{path} has format version {manifest['version']}. Upgrade bese.")
    if not intact:
        raise damaged
    return manifest
