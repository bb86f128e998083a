"""The command line of make_shards.py: the steps of `bese prepare`, for JSON lines and text."""

import argparse
import gzip
import hashlib
import json
import sys
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from fractions import Fraction
from functools import cache, partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from bese.data.building.holdout import HoldOut
from bese.data.building.leaks import LeakIndex
from bese.data.building.ordering import INDEX_ROW, write_sorted
from bese.data.building.screen import KEPT, Judged, Screen, add_counts
from bese.data.building.writer import ShardWriter
from bese.data.manifest import MANIFEST_NAME, sealed_manifest, shards_fingerprint
from bese.data.plain.encoder import PlainEncoder
from bese.data.reading.records import FieldNames, as_fields, record_text
from bese.data.tally import TextTally
from bese.errors import BeseError, describe_error
from bese.files import draft_folder
from bese.parallel import worker_count
from bese.text_files import decode_text, refuse_lfs_file
from bese.tokenizers.pieces import PieceDecoder
from bese.tokenizers.rules import challenge_model

Recipe = dict[str, Any]  # how the run's shards were made; `pack` writes it into the script
Document = tuple[bytes, np.ndarray]  # the normalised text, and its tokens with BOS first
DOCUMENTS_AT_ONCE = 256  # for each worker


def read_texts(paths: Iterable[Path], field: FieldNames) -> Iterator[str]:
    fields = as_fields(field)
    for path in paths:
        if path.is_file():
            refuse_lfs_file(path)
        opener: Any = gzip.open if path.suffix == ".gz" else open
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else opener(path, "rb") as file:
            count = 0
            try:
                if path.name.removesuffix(".gz").endswith(".txt"):
                    yield decode_text(file.read())
                for line in file:
                    if line.strip():
                        yield record_text(json.loads(line), fields)
                    count += 1
            except (ValueError, EOFError, OSError, RecursionError, zlib.error) as error:
                raise BeseError(
                    f"{path}, line {count + 1}: {str(error).rstrip('.')}. This script reads JSON "
                    "lines in UTF-8, and .txt files, either with or without gzip."
                ) from None


@cache
def coding(blob: bytes, recipe_json: str) -> Callable[[str], Document]:
    """Made once in each worker."""
    recipe: Recipe = json.loads(recipe_json)
    normalize: Callable[[str], str] = str
    if recipe["normalization"] == "challenge":
        from sentencepiece import SentencePieceNormalizer

        normalize = SentencePieceNormalizer(
            model_proto=challenge_model(),
            add_dummy_prefix=False,
            escape_whitespaces=False,
            remove_extra_whitespaces=True,
        ).normalize
    pieces = PieceDecoder(blob, "the tokenizer") if recipe["kind"] == "sentencepiece" else None
    takes_raw = pieces and pieces.normalization() == recipe["normalization"]
    encoder = None if pieces else PlainEncoder(blob, recipe["classes"])

    def code(raw: str) -> Document:
        text = normalize(raw)
        ids = pieces.model.encode(raw if takes_raw else text) if pieces else []
        ids = encoder.encode(text.encode()) if encoder else ids
        return text.encode(), np.array([recipe["bos_id"], *ids], "<u2")

    return code


def code_document(blob: bytes, recipe_json: str, raw: str) -> Document:
    return coding(blob, recipe_json)(raw)


def add_document(writer: ShardWriter, text: bytes, tokens: np.ndarray) -> None:
    writer.write(tokens, np.zeros(1, int), np.array([len(text)]))


class ShardMaker:
    def __init__(self, recipe: Recipe, blob: bytes, folder: Path, workers: int) -> None:
        self.recipe, self.blob, self.folder, self.workers = recipe, blob, folder, workers
        self.code = coding(blob, json.dumps(recipe))
        self.screen = Screen(
            LeakIndex(),
            lambda texts: [self.code(text.decode())[0] for text in texts],
            recipe["leak_check"],
            recipe["quality_filter"],
            recipe["easy_to_hard"],
            cuts_passages=recipe["prepare_version"] > 1,
        )
        self.pieces = PieceDecoder(blob, "") if recipe["kind"] == "sentencepiece" else None

    def coded(self, texts: Iterator[str]) -> Iterator[Document]:
        work = partial(code_document, self.blob, json.dumps(self.recipe))
        with ProcessPoolExecutor(self.workers, get_context("fork")) as pool:
            while some := [*islice(texts, DOCUMENTS_AT_ONCE * self.workers)]:
                yield from pool.map(work, some, chunksize=DOCUMENTS_AT_ONCE // 8)

    def validation(self, texts: Iterator[str]) -> dict[str, Any]:
        writer = ShardWriter(self.folder, "val", self.recipe["shard_tokens"])
        tally, lossless = TextTally(), self.recipe["lossless"] or bool(self.pieces)
        for text, tokens in self.coded(texts):
            add_document(writer, text, tokens)
            tally.add(text)
            self.screen.leaks.add(text)
            lossless = lossless and (not self.pieces or self.pieces.text(tokens) == text)
        return {"lossless": lossless, **tally.facts(), **writer.close()}

    def screened(self, texts: Iterator[str]) -> Iterator[tuple[Judged, np.ndarray]]:
        """With its tokens. Only the parts of a document that was cut are encoded anew."""
        self.screen.leaks.seal()
        for text, tokens in self.coded(texts):
            for each in self.screen.judge([text], [text]):
                is_part = each.verdict == KEPT and each.raw != text
                yield each, self.code(each.raw.decode())[1] if is_part else tokens

    def training(self, texts: Iterator[str]) -> dict[str, Any]:
        recipe, rows = self.recipe, []
        sort, size, room = recipe["easy_to_hard"], recipe["shard_tokens"], recipe["train_tokens"]
        writer = ShardWriter(self.folder, "unsorted" if sort else "train", size)
        counts = self.screen.counts()
        for each, tokens in self.screened(texts):
            if each.verdict != KEPT:
                add_counts(counts, [each])
            elif (room := room - len(tokens)) < 0:
                break
            else:
                add_document(writer, each.text, tokens)
                add_counts(counts, [each])
                if sort:
                    rows.append((each.difficulty, len(tokens), len(each.text)))
        if sort:
            unsorted = [self.folder / entry["name"] for entry in writer.entries]
            writer = ShardWriter(self.folder, "train", size)
            write_sorted(np.array(rows, INDEX_ROW), unsorted, size, writer, lambda *_: None)
            for path in unsorted:
                path.unlink()
        return {
            "order": "easy-to-hard" if sort else "source",
            **counts,
            **writer.close(),
        }


def read_tokenizer(path: Path, recipe: Recipe) -> bytes:
    """As bese writes it, whatever an editor or git has done to a JSON file's line ends."""
    blob = path.read_bytes()
    if recipe["kind"] != "sentencepiece":
        blob = blob.removeprefix(b"\xef\xbb\xbf").rstrip() + b"\n"
    if hashlib.sha256(blob).hexdigest() != recipe["sha256"]:
        raise BeseError(f"{path} is not the tokenizer of this entry. Restore it.")
    return blob


def splits(flags: argparse.Namespace, version: int) -> tuple[Iterator[str], Iterator[str]]:
    """The validation texts, which must be read first, and the training texts."""
    train = read_texts(flags.train, flags.field)
    if flags.val:
        return read_texts(flags.val, flags.field), train
    if flags.val_first:
        return islice(train, flags.val_first), train
    if not all(path.is_file() for path in flags.train):
        raise BeseError("--val-share reads --train three times, so each of those must be a file.")

    def documents() -> Iterator[bytes]:
        return map(str.encode, read_texts(flags.train, flags.field))

    def by_count(index: int, text: bytes) -> tuple[bytes | None, bytes | None]:
        """As version 1 held out: documents 1, 101, 201 and so on."""
        held, among = Fraction(str(flags.val_share)).as_integer_ratio()
        return (None, text) if index * held % among < held else (text, None)

    split = HoldOut(map(len, documents()), flags.val_share).split if version > 1 else by_count

    def side(which: int) -> Iterator[str]:
        parts = (split(index, text)[which] for index, text in enumerate(documents()))
        return (part.decode() for part in parts if part is not None)

    return side(1), side(0)


def write_folder(flags: argparse.Namespace, recipe: Recipe, blob: bytes) -> dict[str, Any]:
    """Whole or not at all. Returns the manifest."""
    out, (val, train) = flags.out.resolve(), splits(flags, recipe["prepare_version"])
    if out.exists():
        raise BeseError(f"{flags.out} already exists. Choose another --out.")
    with draft_folder(out.parent, f".{out.name}.") as draft:
        maker = ShardMaker(recipe, blob, draft, worker_count(flags.workers))
        entry = {key: recipe[key] for key in ("kind", "sha256", "bos_id", "token_bytes")}
        content = {
            "prepare_version": recipe["prepare_version"],
            "source": "make_shards.py, from " + ", ".join(path.name for path in flags.train[:3]),
            "normalization": recipe["normalization"],
            "val": maker.validation(val),
            "train": maker.training(train),
            "tokenizer": entry | {"base64": b64encode(blob).decode()},
        }
        for split in ("val", "train"):
            if not content[split]["bytes"]:
                raise BeseError(f"no text is left for the {split} shards. Name more documents.")
        (draft / MANIFEST_NAME).write_text(json.dumps(sealed_manifest(content)))
        draft.replace(out)
    return content


def make_shards(script: Path, recipe_json: str) -> None:
    recipe: Recipe = json.loads(recipe_json)
    parser = argparse.ArgumentParser(description="Make the shards that train_gpt.py reads.")
    parser.add_argument("--train", type=Path, nargs="+", required=True, help="files, or -")
    held = parser.add_mutually_exclusive_group()
    held.add_argument("--val", type=Path, nargs="+")
    held.add_argument("--val-first", type=int, metavar="N", help="hold out the first N of --train")
    held.add_argument("--val-share", type=float, default=0.01, help="or a share, as prepare does")
    parser.add_argument("--field", action="append", help="repeat it to join several")
    parser.add_argument("--workers", type=int, help="default: one a core")
    parser.add_argument("--out", type=Path, required=True)
    flags = parser.parse_args()
    if not 0 < flags.val_share < 1 or (flags.val_first is not None and flags.val_first < 1):
        parser.error("--val-share must lie between 0 and 1, and --val-first be 1 or more.")
    try:
        made = write_folder(flags, recipe, read_tokenizer(script.with_name(recipe["file"]), recipe))
    except (BeseError, OSError) as error:
        sys.exit(describe_error(error))
    marks = [shard["sha256"] for split in ("train", "val") for shard in made[split]["shards"]]
    same = shards_fingerprint(made, marks) == recipe["fingerprint"]
    same_text = made["val"]["text_sha256"] == recipe["val_text_id"]
    print(
        f"wrote {flags.out}: {made['train']['tokens']:,} training tokens, and "
        f"{made['val']['bytes']:,} bytes of validation text.\n"
        f"That text is {'' if same_text else 'not '}the one that the logs scored, and these are "
        f"{'' if same else 'not '}the very shards that the runs read."
    )
