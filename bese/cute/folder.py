"""The folder that a build or an export writes, and replacing one without losing anything."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bese.api import load
from bese.cute.kept import SHARDS
from bese.errors import BeseError
from bese.files import cannot_write, draft_folder, real_path, write_atomic
from bese.text_files import read_json_object
from bese.tokenizers.cute import CuteTokenizer
from bese.tokenizers.cute_export import tokenizer_config, tokenizer_json

OURS, THEIRS, SETTINGS = "cute.json", "tokenizer.json", "tokenizer_config.json"
MANIFEST = "manifest.json"
SHARD_FOLDER = "shards"  # where a build of version 1 left its corpus
MANIFEST_FORMAT, MANIFEST_VERSION = "bese-cute-build", 2
DRAFT = ".cute-draft-"


def write_tokenizer(tokenizer: CuteTokenizer, folder: Path) -> None:
    write_atomic(folder / OURS, tokenizer.to_bytes())
    write_atomic(folder / THEIRS, json.dumps(tokenizer_json(tokenizer), ensure_ascii=False) + "\n")
    write_atomic(folder / SETTINGS, json.dumps(tokenizer_config(tokenizer), indent=2) + "\n")


def refuse_to_replace_input(path: Path, output: Path) -> None:
    real, real_output = real_path(path), real_path(output)
    replaced = _earlier_shards(output) and real.is_relative_to(real_output / SHARD_FOLDER)
    if real == real_output or replaced:
        raise BeseError(
            f"the output {output} would replace the corpus {path}. Name another folder."
        )


@contextmanager
def saving_corpus(place: Path | None, output: Path) -> Iterator[Path | None]:
    """A hidden folder that becomes `place` if the block ends without an error."""
    if place is None:
        yield None
        return
    place, output = real_path(place), real_path(output)
    if place.exists() or place.is_relative_to(output) or output.is_relative_to(place):
        raise BeseError(
            f"cannot save the corpus in {place}. Name a new folder, apart from the tokenizer's, "
            "which is made to be shared."
        )
    try:
        with draft_folder(place.parent, f".{place.name}.") as draft:
            yield draft
            draft.replace(place)
    except OSError as error:
        raise cannot_write(place, error) from error


@contextmanager
def drafting(output: Path, building: bool) -> Iterator[Path]:
    """A hidden folder whose files move into `output` if the block ends without an error."""
    try:
        _refuse_to_replace(output, building)
        with draft_folder(output, DRAFT) as draft:
            yield draft
            _publish(draft, output, building)
    except OSError as error:
        raise cannot_write(output, error) from error


def _earlier_shards(output: Path) -> list[str] | None:
    """The files of the corpus that an earlier build left. None if the folder holds no build."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        manifest = read_json_object(output / MANIFEST)
        if manifest["format"] == MANIFEST_FORMAT:
            return list(manifest["corpus"].get("shards", ()))
    return None


def _is_cute(path: Path) -> bool:
    with suppress(BeseError):
        return path.is_file() and load(path).kind == "cute"
    return False


def _refuse_to_replace(output: Path, building: bool) -> None:
    """Only what an earlier build or export wrote may be replaced."""
    if os.path.lexists(output) and not output.is_dir():
        raise BeseError(f"the output {output} is not a folder. Name a folder.")
    shards = _earlier_shards(output)
    if shards is not None and not building:
        raise BeseError(f"{output} holds a build, with its own export. Name another folder.")
    foreign = [] if _is_cute(output / OURS) else [output / OURS]
    foreign += [] if _is_cute(output / THEIRS) else [output / THEIRS, output / SETTINGS]
    if building and shards is None:
        foreign.append(output / MANIFEST)
    if path := next(filter(os.path.lexists, foreign), None):
        raise BeseError(f"{path} would be replaced. Move it, or name another folder.")


def _publish(draft: Path, output: Path, building: bool) -> None:
    """The manifest goes first and comes last, so that a folder with one is whole."""
    if earlier := _earlier_shards(output):
        for shard in (output / SHARD_FOLDER).glob(SHARDS):
            if shard.name in earlier:
                shard.unlink()
        with suppress(OSError):  # it may hold files of the user's
            (output / SHARD_FOLDER).rmdir()
    if building:
        (output / MANIFEST).unlink(missing_ok=True)
    for name in OURS, THEIRS, SETTINGS:
        (draft / name).replace(output / name)
    if building:
        (draft / MANIFEST).replace(output / MANIFEST)
    for left_by_a_killed_run in output.glob(f"{DRAFT}*"):
        shutil.rmtree(left_by_a_killed_run, ignore_errors=True)
