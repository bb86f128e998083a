"""Shards as the challenge publishes them: a SentencePiece model, and no manifest."""

import hashlib
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bese.data.manifest import MANIFEST_NAME, framed_text
from bese.data.official import (
    OFFICIAL_MODEL_DIGEST,
    OFFICIAL_OPENING_DIGEST,
    OFFICIAL_SHARD_TOKENS,
    OFFICIAL_VAL_BYTES,
    OFFICIAL_VAL_DOCUMENTS,
    OFFICIAL_VAL_TOKENS,
)
from bese.data.shards import SHARD_REMEDY, Shard, find_shards, shard_count, shard_name
from bese.errors import BeseError
from bese.text_files import read_json_object, refuse_lfs_pointer
from bese.tokenizers.pieces import PieceDecoder, split_documents


def check_origin(decoder: PieceDecoder, shard: Shard) -> None:
    """Tokens of another model spell a text that this one would encode differently."""
    sample = shard.tokens()[:50_000]
    starts = np.split(sample, np.flatnonzero(sample == shard.bos_id))[1:9]
    if not starts or sample.max() >= shard.vocab_size:
        shard.verify()
    wrong = sum(
        decoder.model.encode(decoder.text(ids[1:257]).decode(errors="replace"))[:128]
        != ids[1:129].tolist()
        for ids in starts
        if decoder.model.unk_id() not in ids
    )
    if 2 * wrong > len(starts):
        raise BeseError(
            f"{shard.path} was made by another tokenizer than {decoder.name}. "
            "Set TOKENIZER_PATH to the model that made it."
        )


def find_official_model(folder: Path) -> Path:
    """In the challenge's layout, datasets/X_sp1024 goes with tokenizers/fineweb_1024_bpe.model."""
    folder = folder.absolute()
    size = folder.name.rpartition("_sp")[2]
    for place in (folder, folder.parent.parent / "tokenizers", folder.parent / "tokenizers"):
        models = sorted(place.glob("*.model"))
        models = [path for path in models if f"_{size}_" in path.name] or models
        if len(models) == 1:
            return models[0]
    raise BeseError(
        f"{folder} has no manifest.json, and no one .model file goes with it. "
        "Set TOKENIZER_PATH to the SentencePiece model that made its shards."
    )


def listed_val_tokens(folder: Path) -> int:
    """By the challenge's own manifest.json, two levels above its shards. 0 if it does not say."""
    folder = folder.absolute()
    with suppress(OSError, ValueError, KeyError, TypeError):
        for entry in read_json_object(folder.parent.parent / MANIFEST_NAME)["datasets"]:
            if entry["name"] == folder.name:
                return int(entry["stats"]["tokens_val"])
    return 0


def survey_official(folder: Path, model_path: Path) -> dict[str, Any]:
    """Work out from the shards and their model what a manifest would have said."""
    refuse_lfs_pointer(blob := model_path.read_bytes(), model_path)
    decoder = PieceDecoder(blob, model_path)
    size, bos_id = len(decoder.pieces), decoder.model.bos_id()
    shards: dict[str, list[Shard]] = {"train": [], "val": []}
    for split, found in shards.items():
        paths = find_shards(folder, split)
        for index, path in enumerate(paths):
            tail = 0 < index == len(paths) - 1
            found.append(Shard(path, shard_count(path), size, bos_id, None, not tail))
            check_origin(decoder, found[-1])
    val = shards["val"]
    for index, shard in enumerate(val):
        shard.verify()
        if shard.path.name != shard_name("val", index):
            raise BeseError(f"{folder / shard_name('val', index)} is missing. {SHARD_REMEDY}")
        if decoder.model.unk_id() in shard.tokens():
            raise BeseError(
                f"{shard.path} holds unknown tokens, whose bytes cannot be counted. "
                "Use a model with byte fallback, or run `bese prepare` on the text."
            )
    if val[0].tokens()[0] != bos_id:
        raise BeseError(f"{val[0].path} does not start with BOS (id {bos_id}). {SHARD_REMEDY}")
    # Markers are private-use characters (U+E000 on), which a model lists before its other pieces.
    if any(piece[:1] == b"\xee" and len(piece) == 3 for piece in decoder.pieces[:16]):
        raise BeseError(
            f"{model_path} has case markers, which would count as text. "
            "Run `bese prepare` on the text."
        )

    digest, sizes, opening, text = hashlib.sha256(), [], "", b""
    for ids in split_documents((shard.tokens() for shard in val), bos_id):
        text = decoder.text(ids)
        opening = opening or hashlib.sha256(text).hexdigest()
        digest.update(framed_text(text))
        sizes.append(len(text))
    model_sha256 = hashlib.sha256(decoder.blob).hexdigest()
    tokens = sum(shard.count for shard in val)
    is_part = opening.startswith(OFFICIAL_OPENING_DIGEST) and (
        len(sizes) < OFFICIAL_VAL_DOCUMENTS
        or (model_sha256.startswith(OFFICIAL_MODEL_DIGEST) and tokens < OFFICIAL_VAL_TOKENS)
    )
    # A deliberate sample has fewer documents than the set, and small training shards beside it.
    full_size = any(shard.count == OFFICIAL_SHARD_TOKENS for shard in shards["train"])
    sign = ""
    if is_part and (full_size or len(sizes) == OFFICIAL_VAL_DOCUMENTS):
        sign = "are only part of the challenge's validation set"
    elif sum(sizes) != OFFICIAL_VAL_BYTES and tokens < (listed := listed_val_tokens(folder)):
        sign = f"are short of the {listed:,} tokens in the {MANIFEST_NAME} two folders up"
    elif decoder.is_cut(text):
        sign = "end in the middle of a document"
    if sign:
        raise BeseError(
            f"{val[-1].path} was shortened: {len(sizes):,} documents in {tokens:,} tokens "
            f"{sign}. {SHARD_REMEDY}"
        )
    part = f"; only {len(sizes):,} of {OFFICIAL_VAL_DOCUMENTS:,} validation documents" * is_part

    manifest: dict[str, Any] = {
        split: {
            "shards": [
                {"name": shard.path.name, "tokens": shard.count, "documents": shard.needs_bos}
                for shard in found
            ]
        }
        for split, found in shards.items()
    }
    manifest["val"] |= {
        "documents": len(sizes),
        "bytes": sum(sizes),
        "text_sha256": digest.hexdigest(),
        "lossless": decoder.normalization() != "tokenizer",
    }
    return manifest | {
        "source": f"SentencePiece shards of {model_path.name}{part}",
        "normalization": decoder.normalization(),
        "tokenizer": {
            "kind": "sentencepiece",
            "sha256": model_sha256,
            "bos_id": bos_id,
            "token_bytes": [len(piece) for piece in decoder.pieces],
            "base64": b64encode(decoder.blob).decode(),
        },
    }
