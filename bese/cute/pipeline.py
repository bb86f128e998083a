"""From a corpus of code to a folder with a tokenizer and its manifest."""

import hashlib
import json
import os
import platform
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, cast

from bese.api import load
from bese.cute import folder
from bese.cute.config import Config
from bese.cute.credentials import without_credentials
from bese.cute.kept import Sample, write_shards
from bese.cute.licences import REFUSALS
from bese.cute.sources import Source, Sources
from bese.data.reading.records import note
from bese.data.shards import file_sha256
from bese.errors import BeseError
from bese.files import write_atomic
from bese.parallel import worker_count
from bese.progress import ShowProgress, progress_bar
from bese.tokenizers.contract import Tokenizer
from bese.tokenizers.cute import CuteTokenizer
from bese.tokenizers.texts import batches

Name = str | os.PathLike[str]
COUNTING_BYTES = 1 << 23  # in a batch


def build(
    corpus: Name | Sequence[Name],
    output: Name,
    config: Config | None = None,
    *,
    save_corpus: Name | None = None,
    progress: bool = False,
) -> Tokenizer:
    """Learn a CUTE tokenizer from folders, files or globs, and write the folder `output`.

    The same texts, config and baseline give the same tokenizer, with any number of workers.
    `save_corpus` is a new folder for the texts that are kept, of which `output` holds none.
    """
    from bese.cute import learning, ranking

    config = Config() if config is None else config
    if not isinstance(config, Config):
        raise BeseError(f"config is {config!r:.60}. Give a bese.cute.Config.")
    names, target = corpus if isinstance(corpus, list | tuple) else [corpus], output_folder(output)
    saved = None if save_corpus is None else output_folder(save_corpus)
    sources = Sources([_name("corpus", name) for name in names], config, target)
    for root in sources.roots:
        folder.refuse_to_replace_input(root.path, target)
    workers = worker_count(config.workers)
    with (
        folder.saving_corpus(saved, target) as shards,
        folder.drafting(target, building=True) as draft,
        progress_bar(progress) as show,
    ):
        baseline, cost = ranking.load_baseline(config.baseline)
        joins = baseline == "none" if config.join_anchors is None else config.join_anchors
        config = replace(config, join_anchors=joins, baseline=baseline)
        clock = _Clock(show)
        with clock.stage("collect"):
            texts, kept = _collect(sources, shards, config, workers, show)
        with clock.stage("count"):
            parts = cast(Iterator[list[bytes]], batches(texts, COUNTING_BYTES))
            counts = ranking.count_words(parts, workers)
        with clock.stage("rank"):
            ranked = ranking.rank_words(counts, cost, config.part_weight, config.longest_anchor)
            anchors = ranked[: config.most_anchors]
        with clock.stage("learn"):
            merges = list(learning.learn(texts, anchors, config))
        with clock.stage("save"):
            tokenizer = CuteTokenizer(config.specials, anchors, merges, joins)
            folder.write_tokenizer(tokenizer, draft)
        used = replace(config, anchor_budget=config.most_anchors)
        manifest = {
            "format": folder.MANIFEST_FORMAT,
            "version": folder.MANIFEST_VERSION,
            "config": asdict(used),
            "baseline": baseline,
            "corpus": kept,
            "vocabulary": {
                "sha256": file_sha256(draft / folder.OURS),
                "tokens": tokenizer.vocab_size,
                "specials": len(config.specials),
                "anchors": len(anchors),
                "merges": len(merges),
                "words_counted": len(counts),
                "words_ranked": len(ranked),
            },
            "versions": _versions(baseline),
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "seconds": clock.seconds,
        }
        write_atomic(draft / folder.MANIFEST, json.dumps(manifest, indent=2) + "\n")
    return tokenizer


def export(tokenizer: Tokenizer | Name, output: Name) -> None:
    """Write a folder that `transformers.AutoTokenizer.from_pretrained` and `bese.load` load."""
    if not isinstance(tokenizer, Tokenizer):
        tokenizer = load(_name("tokenizer", tokenizer))
    if not isinstance(tokenizer, CuteTokenizer):
        raise BeseError(f"{tokenizer!r} is not a CUTE tokenizer. Name cute, or a build's folder.")
    target = output_folder(output)
    with folder.drafting(target, building=False) as draft:
        folder.write_tokenizer(tokenizer, draft)
    if (target / "config.json").exists():
        note(
            "AutoTokenizer may take another class for the model type in config.json, and give "
            "other ids. Load this folder with PreTrainedTokenizerFast."
        )


def output_folder(output: Name) -> Path:
    return Path(os.path.expanduser(_name("output", output)))  # noqa: PTH111 (Path's can raise)


def _name(argument: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise BeseError(f"the {argument} is {value!r:.60}. Give a path.")
    return os.fspath(value)


class _Clock:
    def __init__(self, show: ShowProgress) -> None:
        self.seconds: dict[str, float] = {}
        self._show = show

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        self._show(name, None, "")
        started = time.perf_counter()
        yield
        self.seconds[name] = round(time.perf_counter() - started, 3)


def _collect(
    sources: Sources, shards: Path | None, config: Config, workers: int, show: ShowProgress
) -> tuple[list[bytes], dict[str, Any]]:
    """The texts to learn from, and the manifest's facts on the corpus."""
    sample, digests, size = Sample(config.sample_bytes, config.seed), [], 0

    def noted(source: Source) -> Source:
        nonlocal size
        sample.offer(source)
        digests.append(source.digest)
        size += len(source.data)
        show("collect", None, f"{len(digests):,} files, {size / 1e6:,.0f} MB")
        return source

    if shards:
        write_shards(map(noted, sources), shards, workers)
    else:
        deque(map(noted, sources), 0)
    if not digests:
        causes = f" (skipped: {describe_skips(sources.skipped)})" if sources.skipped else ""
        fix = "Name a folder of source files"
        if sources.skipped.keys() & REFUSALS:
            fix = "Allow more licences, or name the folder that holds the licence file"
        raise BeseError(f"the corpus {sources.label} has no text to learn from{causes}. {fix}.")
    texts = sample.texts()
    return [*without_credentials(texts)], {
        "sha256": hashlib.sha256(b"".join(sorted(digests))).hexdigest(),
        "files": len(digests),
        "bytes": size,
        "sample_files": len(texts),
        "sample_bytes": sum(map(len, texts)),
        "skipped": dict(sorted(sources.skipped.items())),
    }


def describe_skips(skipped: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in sorted(skipped.items()))


def _versions(baseline: str) -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in ["bese", "numpy", "numba", *(["tiktoken"] if baseline == "cl100k" else [])]:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:  # run from a checkout
            versions[name] = None
    return versions
