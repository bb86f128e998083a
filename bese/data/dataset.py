"""Opening a folder of shards for training.

`open_shards` and what it calls are copied into the submission script. They stay small, and need
only numpy, and sentencepiece for a folder with such a model and no manifest.
"""

import json
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from bese.archive.container import MODEL_FILE, MODEL_NAME, stored_tokenizer
from bese.data.manifest import UNFINISHED_NAME, json_sha256, read_manifest, shards_fingerprint
from bese.data.official import OFFICIAL_MODEL_DIGEST, OFFICIAL_SHARD_TOKENS, OFFICIAL_VAL_TOKENS
from bese.data.rereading import check_origins, read_back
from bese.data.shards import SHARD_REMEDY, Shard, file_sha256, find_shards, shard_count
from bese.data.survey import survey_folder
from bese.data.tally import has_official_counts
from bese.errors import BeseError
from bese.text_files import refuse_lfs_pointer

# A compact script whose own shards always have a manifest turns this off, to save the code.
SURVEYS = True


@dataclass(frozen=True, eq=False)
class Dataset:
    tokenizer: bytes = field(repr=False)
    tokenizer_sha256: str
    kind: str
    vocab_size: int
    bos_id: int
    token_bytes: np.ndarray = field(repr=False)
    lossless: bool  # the validation tokens restore the text that val_bytes counts
    normalization: str
    train: tuple[Shard, ...]
    val: tuple[Shard, ...]
    val_tokens: int  # with every BOS
    val_bytes: int
    val_documents: int
    val_text_id: str  # the same for the same text, whatever the tokenizer
    fingerprint: str  # of the tokenizer and the shards, wherever they lie
    source: str
    official_text: bool = False  # by the test of `TextTally`
    preparation: dict[str, Any] = field(default_factory=dict)  # flags that make the same shards
    crlf: bool | None = None  # whether lines end so in a hundredth of the training text, if known

    @property
    def official(self) -> bool:
        """Whether this is the challenge's whole validation set, as far as we know that."""
        miscounted = (
            self.tokenizer_sha256.startswith(OFFICIAL_MODEL_DIGEST)
            and self.val_tokens != OFFICIAL_VAL_TOKENS
        )
        return self.official_text and self.normalization == "challenge" and not miscounted

    def sha256(self) -> str:
        """Of every token. With no manifest, `fingerprint` takes only each shard's first few."""
        with ThreadPoolExecutor() as pool:
            marks = pool.map(lambda x: x.sha256 or file_sha256(x.path), self.train + self.val)
            return json_sha256([self.tokenizer_sha256, self.val_text_id, [*marks]])


def open_dataset(
    folder: Path, tokenizer_path: Path | None = None, *, need_train: bool = True
) -> Dataset:
    """Open a prepared folder, or official shards with their tokenizer.

    Validation shards are read in full. Training shards are checked by header and size, and their
    `verify` is left to the caller.
    """
    return confirm_dataset(open_shards(folder, tokenizer_path, need_train))


def confirm_dataset(data: Dataset, always: bool = False) -> Dataset:
    """With the tests that need the tokenizer itself.

    A manifest is not taken at its word if it has the official counts, or with `always`.
    """
    if not data.val[0].sha256:  # there is no manifest, so the shards have been decoded already
        if data.kind == "gpt2":
            check_origins(data.tokenizer, data.val + data.train)
    elif data.lossless and (always or has_official_counts(data.val_documents, data.val_bytes)):
        stated = {
            "documents": data.val_documents,
            "bytes": data.val_bytes,
            "text_sha256": data.val_text_id,
        }
        return replace(data, official_text=read_back(data.tokenizer, data.val, stated))
    return data


def open_shards(folder: Path, tokenizer_path: Path | None, need_train: bool = True) -> Dataset:
    """`open_dataset`, taking a manifest at its word."""
    folder = Path(folder)
    if tokenizer_path and Path(tokenizer_path, MODEL_NAME).is_file():
        tokenizer_path = Path(tokenizer_path, MODEL_NAME)
    if tokenizer_path and not Path(tokenizer_path).is_file():
        raise BeseError(f"{tokenizer_path}: no such tokenizer file. Check TOKENIZER_PATH.")
    manifest = read_manifest(folder)
    if not manifest:
        if (folder / UNFINISHED_NAME).exists():
            raise BeseError(f"{folder} is unfinished. Run the command that began it again.")
        if not find_shards(folder, "val"):
            raise BeseError(
                f"{folder} is not a folder with fineweb_val_*.bin shards. "
                "Make one with `bese prepare` or `bese fineweb`."
            )
        if not SURVEYS:
            raise BeseError(f"{folder} has no manifest.json, so it is not this script's data.")
        manifest = survey_folder(folder, tokenizer_path)
        tokenizer_path = None  # nothing to compare it with
    tokenizer, counts = manifest["tokenizer"], manifest["val"]
    blob = b64decode(tokenizer["base64"])
    if tokenizer_path and not is_same_tokenizer(Path(tokenizer_path), blob, tokenizer):
        raise BeseError(
            f"the shards in {folder} were made by another tokenizer than {tokenizer_path}. "
            "Unset TOKENIZER_PATH, or prepare the data with that tokenizer."
        )
    train, val = (listed_shards(folder, manifest, split) for split in ("train", "val"))
    if need_train and not train:
        raise BeseError(f"{folder} has no fineweb_train_*.bin shards. {SHARD_REMEDY}")
    for shard in val:
        shard.verify()
    # Without a checksum, a shard is known by its length and a sample of its tokens.
    marks = [shard.sha256 or [shard.count, shard.tokens()[:4096].tolist()] for shard in train + val]
    sizes = [shard.count for shard in train + val]
    full = [shard.count for shard in train[:-1] + val[:-1]]
    crlf_bytes, train_bytes = (manifest["train"].get(key) for key in ("crlf_bytes", "bytes"))
    return Dataset(
        tokenizer=blob,
        tokenizer_sha256=tokenizer["sha256"],
        kind=tokenizer["kind"],
        vocab_size=len(tokenizer["token_bytes"]),
        bos_id=tokenizer["bos_id"],
        token_bytes=np.array(tokenizer["token_bytes"]),
        lossless=counts["lossless"],
        normalization=manifest["normalization"],
        train=train,
        val=val,
        val_tokens=sum(shard.count for shard in val),
        val_bytes=counts["bytes"],
        val_documents=counts["documents"],
        val_text_id=counts["text_sha256"],
        fingerprint=shards_fingerprint(manifest, marks),
        source=manifest["source"],
        official_text=counts.get("official", False)
        and has_official_counts(counts["documents"], counts["bytes"]),
        crlf=100 * crlf_bytes > train_bytes
        if type(crlf_bytes) is type(train_bytes) is int
        else None,
        preparation={
            "leak_check": manifest["train"].get("leaked") is not None,
            "quality_filter": manifest["train"].get("low_quality") is not None,
            "easy_to_hard": manifest["train"].get("order") == "easy-to-hard",
            "train_tokens": sum(shard.count for shard in train),
            "shard_tokens": min(full, default=max(OFFICIAL_SHARD_TOKENS, *sizes)),
            "prepare_version": manifest.get("prepare_version", 1),
        },
    )


def is_same_tokenizer(path: Path, blob: bytes, entry: dict[str, Any]) -> bool:
    if file_sha256(path) in (entry["sha256"], entry.get("file_sha256")):
        return True
    refuse_lfs_pointer(content := path.read_bytes(), path)
    if content.startswith(MODEL_FILE.magic):
        return stored_tokenizer(content, str(path)) == blob
    try:
        return json.loads(content) == json.loads(blob)
    except (ValueError, RecursionError):
        return False


def listed_shards(folder: Path, manifest: dict[str, Any], split: str) -> tuple[Shard, ...]:
    entries = {folder / entry["name"]: entry for entry in manifest[split]["shards"]}
    for path in sorted(entries.keys() ^ set(find_shards(folder, split))):
        fault = "is missing" if path in entries else "is not in the manifest"
        raise BeseError(f"{path} {fault}. {SHARD_REMEDY}")
    size, bos_id = len(manifest["tokenizer"]["token_bytes"]), manifest["tokenizer"]["bos_id"]
    shards = []
    for path, entry in entries.items():
        if (count := shard_count(path)) != entry["tokens"]:
            raise BeseError(
                f"{path} was altered: it has {count:,} tokens, and the manifest says "
                f"{entry['tokens']:,}. {SHARD_REMEDY}"
            )
        shards.append(Shard(path, count, size, bos_id, entry.get("sha256"), entry["documents"] > 0))
    return tuple(shards)
