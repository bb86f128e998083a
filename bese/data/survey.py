"""Shards with a tokenizer file and no manifest, as the challenge and llm.c write them."""

import hashlib
import re
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bese.data.manifest import MANIFEST_NAME
from bese.data.official import (
    OFFICIAL_MODEL_DIGEST,
    OFFICIAL_OPENING_DIGEST,
    OFFICIAL_SHARD_TOKENS,
    OFFICIAL_VAL_BYTES,
    OFFICIAL_VAL_DOCUMENTS,
    OFFICIAL_VAL_TOKENS,
)
from bese.data.shards import SHARD_REMEDY, Shard, find_shards, shard_count, shard_name
from bese.data.tally import TextTally
from bese.errors import BeseError
from bese.text_files import read_json_object, refuse_lfs_pointer
from bese.tokenizers.pieces import PieceDecoder, split_documents
from bese.tokenizers.vocabulary import VocabularyDecoder

# A private-use character (U+E000 to U+EFFF) before a small letter, however tokens spell it.
CASE_MARKER = rb"\xee.. ?[a-z]"
MARKER_BYTES = 10_000  # marked web text has one in about 30 bytes
SHORT_TEXT = 256  # bytes, which may well have no capital


def open_decoder(path: Path) -> PieceDecoder | VocabularyDecoder:
    refuse_lfs_pointer(blob := path.read_bytes(), path)
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return PieceDecoder(blob, path) if blob[:3:2] == b"\n\n" else VocabularyDecoder(blob)
    raise BeseError(
        f"{path} is not a SentencePiece .model or a plain GPT-2-style tokenizer.json, as a folder "
        "that has no manifest.json needs. Name the shards' own, or run `bese prepare` on the text."
    )


def check_origin(shard: Shard, encoded_again: Callable[[np.ndarray], list[int]]) -> None:
    """Tokens of another model spell a text that this one would encode differently."""
    sample = shard.tokens()[:50_000]
    starts = np.split(sample, np.flatnonzero(sample == shard.bos_id))[1:9]
    if not starts or sample.max() >= shard.vocab_size:
        shard.verify()
    wrong = sum(encoded_again(ids[1:257])[:128] != ids[1:129].tolist() for ids in starts)
    if 2 * wrong > len(starts):
        raise BeseError(
            f"{shard.path} was made by another tokenizer than the one named or found. "
            "Set TOKENIZER_PATH to the one that made it."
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
    if (folder / "tokenizer.json").is_file():
        return folder / "tokenizer.json"
    raise BeseError(
        f"{folder} has no manifest.json, and no one tokenizer goes with it. Set TOKENIZER_PATH "
        "to the SentencePiece .model or the tokenizer.json that made its shards."
    )


def listed_val_tokens(folder: Path) -> int:
    """By the challenge's own manifest.json, two levels above its shards. 0 if it does not say."""
    folder = folder.absolute()
    with suppress(OSError, ValueError, KeyError, TypeError):
        for entry in read_json_object(folder.parent.parent / MANIFEST_NAME)["datasets"]:
            if entry["name"] == folder.name:
                return int(entry["stats"]["tokens_val"])
    return 0


def count_case_markers(text: bytes) -> int:
    """None, unless they outnumber its capitals: web pages have such characters as icons."""
    markers = len(re.findall(CASE_MARKER, text))
    return markers if markers and markers > len(re.findall(rb"[A-Z]", text)) else 0


def survey_official(folder: Path, model_path: Path) -> dict[str, Any]:
    """Work out from the shards and their tokenizer what a manifest would have said."""
    decoder = open_decoder(model_path)
    size, bos_id = len(decoder.pieces), decoder.bos_id
    shards: dict[str, list[Shard]] = {"train": [], "val": []}
    for split, found in shards.items():
        paths = find_shards(folder, split)
        for index, path in enumerate(paths):
            tail = 0 < index == len(paths) - 1
            found.append(Shard(path, shard_count(path), size, bos_id, None, not tail))
            if isinstance(decoder, PieceDecoder):
                check_origin(found[-1], decoder.encoded_again)
    val = shards["val"]
    for index, shard in enumerate(val):
        shard.verify()
        if shard.path.name != shard_name("val", index):
            raise BeseError(f"{folder / shard_name('val', index)} is missing. {SHARD_REMEDY}")
        if isinstance(decoder, PieceDecoder) and decoder.model.unk_id() in shard.tokens():
            raise BeseError(
                f"{shard.path} holds unknown tokens, whose bytes cannot be counted. "
                "Use a model with byte fallback, or run `bese prepare` on the text."
            )
    if val[0].tokens()[0] != bos_id:
        raise BeseError(f"{val[0].path} does not start with BOS (id {bos_id}). {SHARD_REMEDY}")

    tally, opening, text, markers, folded = TextTally(), "", b"", 0, 0
    for ids in split_documents((shard.tokens() for shard in val), bos_id):
        text = decoder.text(ids)
        opening = opening or hashlib.sha256(text).hexdigest()
        tally.add(text)
        markers += count_case_markers(text)
        folded += len(text) * text.decode(errors="ignore").islower()
    # A model lists markers of its own before its other pieces.
    listed_markers = any(piece[:1] == b"\xee" and len(piece) == 3 for piece in decoder.pieces[:16])
    if listed_markers or markers * MARKER_BYTES > tally.size:
        raise BeseError(
            f"{folder} has case markers, which would count as text. "
            "Run `bese prepare` on the original text."
        )
    # Any model with byte fallback has the 26 capitals as bytes.
    knows_case = sum(piece != piece.lower() for piece in decoder.pieces) > 26
    is_folded = folded > max(tally.size / 2, SHORT_TEXT * knows_case)
    documents = tally.documents
    model_sha256 = hashlib.sha256(decoder.blob).hexdigest()
    tokens = sum(shard.count for shard in val)
    is_part = opening.startswith(OFFICIAL_OPENING_DIGEST) and (
        documents < OFFICIAL_VAL_DOCUMENTS
        or (model_sha256.startswith(OFFICIAL_MODEL_DIGEST) and tokens < OFFICIAL_VAL_TOKENS)
    )
    # A deliberate sample has fewer documents than the set, and small training shards beside it.
    full_size = any(shard.count == OFFICIAL_SHARD_TOKENS for shard in shards["train"])
    sign = ""
    if is_part and (full_size or documents == OFFICIAL_VAL_DOCUMENTS):
        sign = "are only part of the challenge's validation set"
    elif tally.size != OFFICIAL_VAL_BYTES and tokens < (listed := listed_val_tokens(folder)):
        sign = f"are short of the {listed:,} tokens in the {MANIFEST_NAME} two folders up"
    elif isinstance(decoder, PieceDecoder) and decoder.is_cut(text):
        sign = "end in the middle of a document"
    if sign:
        raise BeseError(
            f"{val[-1].path} was shortened: {documents:,} documents in {tokens:,} tokens "
            f"{sign}. {SHARD_REMEDY}"
        )
    part = f"; only {documents:,} of {OFFICIAL_VAL_DOCUMENTS:,} validation documents" * is_part

    manifest: dict[str, Any] = {
        split: {
            "shards": [
                {"name": shard.path.name, "tokens": shard.count, "documents": shard.needs_bos}
                for shard in found
            ]
        }
        for split, found in shards.items()
    }
    lossless = decoder.normalization() != "tokenizer" and not is_folded
    manifest["val"] |= tally.facts() | {"lossless": lossless}
    name = "SentencePiece" if isinstance(decoder, PieceDecoder) else "GPT-2"
    return manifest | {
        "source": f"{name} shards of {model_path.name}{part}" + "; case-folded text" * is_folded,
        "normalization": decoder.normalization(),
        "tokenizer": {
            "kind": decoder.kind,
            "sha256": model_sha256,
            "bos_id": bos_id,
            "token_bytes": [len(piece) for piece in decoder.pieces],
            "base64": b64encode(decoder.blob).decode(),
        },
    }


def survey_folder(folder: Path, model_path: Path | None) -> dict[str, Any]:
    return survey_official(folder, Path(model_path or find_official_model(folder)))
