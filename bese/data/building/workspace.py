"""The output folder while it is being made. Work stays hidden in it until all of it is done."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from bese.data.manifest import (
    MANIFEST_NAME,
    MANIFEST_VERSION,
    UNFINISHED_NAME,
    json_sha256,
    sealed_manifest,
)
from bese.data.shards import find_shards
from bese.errors import BeseError
from bese.files import provisional_folder
from bese.text_files import read_json_object

REQUEST_NAME = ".request"
TOKENIZER_NAMES = ("tokenizer.json", "tokenizer.model")
_CHECKPOINT = "checkpoint.json"
_LOCK = "lock"
_log = logging.getLogger(__name__)


class InterruptedRun(BeseError):
    """A fault that may pass, such as a broken download. The work so far is kept."""


def output_files(out: Path) -> list[Path]:
    """The files in a folder that a finished run would replace."""
    named = [out / name for name in (MANIFEST_NAME, *TOKENIZER_NAMES)]
    return [*filter(Path.exists, named), *find_shards(out, "val"), *find_shards(out, "train")]


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def _replace(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)


class Workspace:
    """`request` is a digest of the inputs and settings, or empty if the input cannot be known."""

    def __init__(self, out: Path, request: str) -> None:
        self.out, self.request = out, request
        self.folder = out / UNFINISHED_NAME
        self.already_done = False

    def begin(self, overwrite: bool, tokenizer: bytes) -> None:
        if (self.folder / MANIFEST_NAME).exists():
            self._move_in()
        ours = _read(self.out / REQUEST_NAME)
        taken = [
            path
            for path in output_files(self.out)
            if ours or path.name not in TOKENIZER_NAMES or path.read_bytes() != tokenizer
        ]
        if taken and not overwrite:
            if not self.request or ours != self.request or taken[0].name != MANIFEST_NAME:
                raise BeseError(
                    f"{self.out} already holds {taken[0].name}, from other inputs or settings, "
                    "or an earlier release. Choose another --out, or replace its data with "
                    "--overwrite."
                )
            self.already_done = True
            return
        if not self.request or _read(self.folder / REQUEST_NAME) != self.request:
            if self.has_progress():
                _log.warning("%s: the unfinished run had other inputs; starting over.", self.out)
            self.clear()
            _replace(self.folder / REQUEST_NAME, self.request)

    def clear(self) -> None:
        for path in self.folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != _LOCK:
                path.unlink()

    def has_progress(self) -> bool:
        return (self.folder / _CHECKPOINT).exists()

    def checkpoint(self) -> dict[str, Any] | None:
        try:
            saved = read_json_object(self.folder / _CHECKPOINT)
            return saved["state"] if saved["checksum"] == json_sha256(saved["state"]) else None
        except (FileNotFoundError, ValueError, KeyError):
            return None

    def save(self, state: dict[str, Any]) -> None:
        """Nothing is synced here: a run that resumes checks the files against their checksums."""
        saved = {"checksum": json_sha256(state), "state": state}
        _replace(self.folder / _CHECKPOINT, json.dumps(saved))

    def publish(self, content: dict[str, Any], tokenizer: bytes) -> None:
        """Write the manifest, and bring it and the files that it lists into the open."""
        manifest = sealed_manifest(content)
        (self.folder / _tokenizer_name(manifest)).write_bytes(tokenizer)
        draft = self.folder / "manifest.draft"
        draft.write_text(_layout(manifest) + "\n")
        for name in (*_listed(manifest), draft.name):
            with (self.folder / name).open("r+b") as file:
                os.fsync(file.fileno())
        draft.replace(self.folder / MANIFEST_NAME)
        self._move_in()

    def _move_in(self) -> None:
        """The old manifest goes first and the new one comes last. Any step can be repeated."""
        names = _listed(read_json_object(self.folder / MANIFEST_NAME))
        for path in output_files(self.out):
            if path.name not in names:
                path.unlink()
        for name in (*names, REQUEST_NAME, MANIFEST_NAME):
            if (self.folder / name).exists():
                (self.folder / name).replace(self.out / name)


def _tokenizer_name(manifest: dict[str, Any]) -> str:
    return TOKENIZER_NAMES[manifest["tokenizer"]["kind"] == "sentencepiece"]


def _listed(manifest: dict[str, Any]) -> list[str]:
    shards = manifest["val"]["shards"] + manifest["train"]["shards"]
    return [_tokenizer_name(manifest), *(entry["name"] for entry in shards)]


def _layout(value: Any, indent: str = "") -> str:
    """JSON with a line for each setting and each shard, but not for each token."""
    inner = indent + "  "
    if isinstance(value, dict):
        lines = [f"{inner}{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value)


@contextmanager
def open_workspace(
    out: Path, request: object, *, overwrite: bool, tokenizer: bytes
) -> Iterator[Workspace]:
    """Hold `out` for one run. A mistake leaves it as it was; an interruption keeps the work.

    `request` is JSON that tells runs apart, or None if this run is like no other.
    """
    if out.exists() and not out.is_dir():
        raise BeseError(f"{out} is a file. Name a folder with --out.")
    space = Workspace(out, "" if request is None else json_sha256([MANIFEST_VERSION, request]))
    try:
        with provisional_folder(space.folder), FileLock(space.folder / _LOCK, timeout=0):
            keep, begun = True, False
            try:
                space.begin(overwrite, tokenizer)
                begun = not space.already_done
                yield space
                keep = not begun
            except BeseError as error:
                keep = not begun or isinstance(error, InterruptedRun)
                raise
            finally:
                moving = (space.folder / MANIFEST_NAME).exists()
                if not (moving or (keep and space.has_progress())):
                    shutil.rmtree(space.folder, ignore_errors=True)
    except Timeout:
        raise BeseError(
            f"another run is writing {out}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise InterruptedRun(
            f"cannot write {out}: {error.strerror or error}. Make room or mend the folder, and "
            "run the same command again; it goes on where it stopped."
        ) from error
