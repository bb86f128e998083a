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
MANIFEST, SHARD_FOLDER = "manifest.json", "shards"
MANIFEST_FORMAT, MANIFEST_VERSION = "bese-cute-build", 1
DRAFT = ".cute-draft-"


def write_tokenizer(tokenizer: CuteTokenizer, folder: Path) -> None:
    write_atomic(folder / OURS, tokenizer.to_bytes())
    write_atomic(folder / THEIRS, json.dumps(tokenizer_json(tokenizer), ensure_ascii=False) + "\n")
    write_atomic(folder / SETTINGS, json.dumps(tokenizer_config(tokenizer), indent=2) + "\n")


def refuse_to_replace_input(path: Path, output: Path) -> None:
    real, real_output = real_path(path), real_path(output)
    if real == real_output or real.is_relative_to(real_output / SHARD_FOLDER):
        raise BeseError(
            f"the output {output} would replace the corpus {path}. Name another folder."
        )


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
    """None if the folder holds no build."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        manifest = read_json_object(output / MANIFEST)
        if manifest["format"] == MANIFEST_FORMAT:
            return list(manifest["corpus"]["shards"])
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
        foreign += [output / MANIFEST, output / SHARD_FOLDER]
    elif shards is not None:
        foreign += [p for p in (output / SHARD_FOLDER).glob(SHARDS) if p.name not in shards]
    if path := next(filter(os.path.lexists, foreign), None):
        raise BeseError(f"{path} would be replaced. Move it, or name another folder.")


def _publish(draft: Path, output: Path, building: bool) -> None:
    """The manifest goes first and comes last, so that a folder with one is whole."""
    if building:
        (output / MANIFEST).unlink(missing_ok=True)
    for name in OURS, THEIRS, SETTINGS:
        (draft / name).replace(output / name)
    if building:
        (output / SHARD_FOLDER).mkdir(exist_ok=True)
        for shard in (output / SHARD_FOLDER).glob(SHARDS):
            shard.unlink()
        for shard in (draft / SHARD_FOLDER).iterdir():
            shutil.move(shard, output / SHARD_FOLDER)
        (draft / MANIFEST).replace(output / MANIFEST)
    for left_by_a_killed_run in output.glob(f"{DRAFT}*"):
        shutil.rmtree(left_by_a_killed_run, ignore_errors=True)
