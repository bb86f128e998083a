"""The challenge's shards, downloaded as they are and given a manifest."""

from base64 import b64decode
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from bese.data.building.builder import report_finished
from bese.data.building.screen import COUNTS
from bese.data.building.workspace import open_workspace
from bese.data.hub.challenge import MODEL, check_validation, published_shards, tokens_in
from bese.data.hub.remote import RemoteFile, Repository
from bese.data.settings import Handling, Report
from bese.data.shards import Shard, file_sha256, find_shards, shard_count, shard_name
from bese.data.survey import survey_official
from bese.parallel import map_in_order, worker_count
from bese.progress import ShowProgress, progress_bar

_MOST_CONNECTIONS = 8
_SLICE = 1 << 22


def mirror_shards(
    repository: Repository, out: Path, train_tokens: int, check_counts: bool, handling: Handling
) -> Report:
    """Fetch the validation shards, and whole training shards until they hold `train_tokens`."""
    workers = min(worker_count(handling.workers), _MOST_CONNECTIONS)
    model = repository.require(MODEL)
    val = list(published_shards(repository, "val"))
    train = list(_enough(published_shards(repository, "train"), train_tokens))
    request = [[(file.size, file.tag) for file in (model, *val, *train)], check_counts]
    with (
        open_workspace(out, request, overwrite=handling.overwrite, tokenizer=b"") as space,
        progress_bar(handling.progress) as show,
    ):
        if space.already_done:
            return report_finished(out)
        outcome = "resumed" if space.has_progress() else "made"
        folder, model_path = space.folder, space.folder / Path(MODEL).name
        model.download(model_path)
        space.save({})
        _download(val, folder, "val", workers, show)
        # Check before the long download. Once that has begun, the check was passed.
        if check_counts and not find_shards(folder, "train"):
            early = survey_official(folder, model_path)
            counts = early["val"] | {"tokens": sum(map(tokens_in, val))}
            check_validation(val[-1].name, counts, True, early["tokenizer"]["sha256"])
        _download(train, folder, "train", workers, show)
        show("checking", None, "")
        manifest = survey_official(folder, model_path)
        manifest["source"] = f"fineweb10B_sp1024 of {repository.description}"
        for split in ("val", "train"):
            described = _describe(find_shards(folder, split), manifest["tokenizer"], workers)
            manifest[split] = described | manifest[split] | {"shards": described["shards"]}
        manifest["train"] |= {"order": "source", "crlf_bytes": 0} | dict.fromkeys(COUNTS)
        space.publish(manifest, b64decode(manifest["tokenizer"]["base64"]))
    return Report.of(manifest, outcome)


def _enough(files: Iterator[RemoteFile], tokens: int) -> Iterator[RemoteFile]:
    while tokens > 0 and (file := next(files, None)):
        yield file
        tokens -= tokens_in(file)


def _download(
    files: Sequence[RemoteFile], folder: Path, split: str, workers: int, show: ShowProgress
) -> None:
    paths = [folder / shard_name(split, index) for index in range(len(files))]
    size, stop = sum(file.size for file in files), Event()
    # Unlike an executor, this pool is left without a wait for threads that sit out a rate limit.
    with ThreadPool(workers) as pool:
        try:
            pending = [
                pool.apply_async(file.download, (path, stop))
                for file, path in zip(files, paths, strict=True)
            ]
            while pending:
                pending[0].wait(0.25)
                for finished in [download for download in pending if download.ready()]:
                    finished.get()
                    pending.remove(finished)
                held = sum(map(_size, paths))
                show(split, held / max(size, 1), f"{held / 1e6:,.0f} of {size / 1e6:,.0f} MB")
        finally:
            stop.set()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _describe(paths: Sequence[Path], tokenizer: dict[str, Any], workers: int) -> dict[str, Any]:
    """One split's part of the manifest, as a ShardWriter would have kept it."""
    token_bytes, bos_id = np.array(tokenizer["token_bytes"], np.uint16), tokenizer["bos_id"]

    def describe(path: Path) -> tuple[dict[str, Any], int]:
        needs_bos = path != paths[-1] or len(paths) == 1
        shard = Shard(path, shard_count(path), len(token_bytes), bos_id, None, needs_bos)
        shard.verify()
        tokens = shard.tokens()
        starts = np.flatnonzero(tokens == bos_id)
        before, own = (
            sum(int(token_bytes[part[i : i + _SLICE]].sum()) for i in range(0, len(part), _SLICE))
            for part in np.split(tokens, [starts[0] if len(starts) else len(tokens)])
        )
        entry = {"name": path.name, "tokens": shard.count, "documents": len(starts), "bytes": own}
        return entry | {"sha256": file_sha256(path)}, before

    entries, befores = zip(*map_in_order(describe, paths, workers), strict=True)
    # What precedes a shard's first BOS ends a document of the shard before.
    for entry, before in zip(entries, befores[1:], strict=False):
        entry["bytes"] += before
    totals = {key: sum(entry[key] for entry in entries) for key in ("documents", "bytes", "tokens")}
    return {**totals, "shards": list(entries)}
