"""What a log says of its run, so that a reviewer needs no other file, and `check` can compare."""

import json
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version

from bese.data.dataset import Dataset
from model.config import Config
from model.train.runlog import quoted

PACKAGES = ("numpy", "torch", "triton", "flash_attn_3", "constriction", "sentencepiece")


def package_versions() -> dict[str, str]:
    found = {}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def statements(config: Config, data: Dataset) -> list[str]:
    """The settings of `data` only say where the shards lie, so their digests stand in for them."""
    lines = [
        f"val_text_id:{data.val_text_id} shards_sha256:{data.sha256()}",
        " ".join(f"{key}:{value}" for key, value in data.preparation.items()),
        "packages " + " ".join(f"{name}=={number}" for name, number in package_versions().items()),
    ]
    for section in (config.model, config.train, config.export, config.eval):
        pairs = (
            f"{name}={quoted(value) if isinstance(value, str) else json.dumps(value)}"
            for name, value in asdict(section).items()
        )
        lines.append(f"settings [{section.title}] {' '.join(pairs)}")
    if not data.preparation["leak_check"]:
        lines.append("warning: no leak check has kept validation text out of the training shards")
    return lines


def final_pass(config: Config) -> str:
    """The released name of the last line says int6 and sliding window, whatever ran."""
    export, scoring = config.export, config.eval
    parts = {
        "trellis" if export.method == "trellis" else f"int{export.bits}": True,
        "by_document" if scoring.by_document else "sliding_window": True,
        "test_time_training": scoring.ttt_rank,
        "global_phases": scoring.global_documents,
        "fitted_tilt": scoring.fitted,
        "memory_tilt": scoring.memory and not scoring.fitted,
        "ngram_tilt": scoring.tilt and not scoring.fitted,
    }
    return "+".join(name for name, used in parts.items() if used)
