"""The facts of a model file, a run or a sweep (`info`), and of a config (`estimate`).

Each function returns what the command's --json prints. A file is described whatever network made
it, and a run also if some of its files are damaged.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import bese
from bese.archive import ARCHIVE_PREFIX, pack_tokenizer
from bese.errors import BeseError, cause_of
from bese.files import read_json_object
from model.config import Config
from model.experiments.runs import runs_by_depth, settings_of
from model.inference.load import complete_training_text, find_model_file
from model.nn import token_flops
from model.quant.budget import COARSEST_STEP, plan_size
from model.quant.modelfile import (
    MODEL_FORMAT,
    OtherNetworkError,
    TrainingText,
    decode_model,
    open_model,
)
from model.train.folder import RunFolder
from model.train.script import build_script

Facts = dict[str, Any]
HEADLINE = ("val_bpb", "lossless", "steps", "bytes_total")  # of each run in a sweep


def describe(path: Path) -> Facts:
    """Its "kind" is "run", "sweep" or "model". A submission's folder counts as its model file."""
    folder = RunFolder(path)
    if folder.config.is_file() or folder.result.is_file():
        return describe_run(folder)
    if not folder.model.exists():
        runs = sorted((run for level in runs_by_depth(path) for run in level), key=lambda r: r.path)
        if runs:
            return {"path": str(path), "runs": [*map(headline, runs)], "kind": "sweep"}
    return describe_model(find_model_file(path))


def describe_model(path: Path) -> Facts:
    blob, source, other_network = path.read_bytes(), str(path), None
    archive = open_model(blob, source)
    try:
        decode_model(blob, source)
    except OtherNetworkError as error:
        other_network = str(error)
    meta, stored_tokenizer = archive.meta, archive.arrays["tokenizer"].tobytes()
    tokenizer = bese.loads(stored_tokenizer)
    with MODEL_FORMAT.reading(source):
        text = complete_training_text(TrainingText(**meta.get("text", {})), path)

    def stored_bytes(name: str) -> int:
        """A weight's row scales, and the like, are arrays named NAME.PART."""
        return sum(n for part, n in archive.stored_bytes.items() if part.split(".")[0] == name)

    weights = [
        {"name": name, "shape": array.shape, "parameters": array.size, "bytes": stored_bytes(name)}
        for name, array in archive.arrays.items()
        if "." not in name and name not in ("tokenizer", "probe")
    ]
    return {
        "path": source,
        "version": ARCHIVE_PREFIX.unpack_from(blob)[1],
        "bytes_model": len(blob),
        "model_sha256": hashlib.sha256(blob).hexdigest(),
        "parameters": sum(weight["parameters"] for weight in weights),
        "tokenizer": {
            "kind": tokenizer.kind,
            "vocab_size": tokenizer.vocab_size,
            "lossless": tokenizer.lossless,
            "sha256": hashlib.sha256(stored_tokenizer).hexdigest(),
        },
        "normalization": text.normalization,  # of the training text; None is unknown
        "crlf": text.crlf,
        "ngram_pairs": len(archive.arrays.get("ngram.after_pair", ())),
        "recurrent": meta["recurrent"],
        "other_network": other_network,  # why this package cannot run it
        "settings": {f"{s}.{key}": v for s in ("model", "eval") for key, v in meta[s].items()},
        "weights": weights,
        "kind": "model",
    }


def describe_run(folder: RunFolder) -> Facts:
    """A file that cannot be read is named in "faults", and the others are still described."""
    faults: list[str] = []

    def read(path: Path, reader: Callable[[], Any]) -> Any:
        try:
            return reader() if path.exists() else None
        except (BeseError, OSError) as error:
            faults.append(cause_of(error))
            return None

    result = read(folder.result, folder.saved_result)
    model = read(folder.model, lambda: describe_model(folder.model))
    if result and not folder.model.exists():
        faults.append(f"{folder.model} is missing.")
    elif result and model and model["model_sha256"] != result.model_sha256:
        faults.append(f"{folder.model} is not the file that the run scored.")
    metrics = read(folder.metrics, folder.saved_metrics) or []
    return {
        "path": str(folder.path),
        "finished": headline(folder)["finished"],
        "last_step": max((row["step"] for row in metrics), default=0),
        "result": read_json_object(folder.result) if result else None,
        "settings": read(folder.config, lambda: settings_of(folder)) or {},
        "files": {f.name: f.stat().st_size for f in sorted(folder.path.iterdir()) if f.is_file()},
        "model": model,
        "faults": faults,
        "kind": "run",
    }


def headline(folder: RunFolder) -> Facts:
    result = None
    with suppress(BeseError, OSError):  # `describe_run` tells what is wrong
        result = folder.saved_result() if folder.is_finished() else None
    figures = {name: getattr(result, name) if result else None for name in HEADLINE}
    return {"path": str(folder.path), "finished": result is not None} | figures


def estimate_run(config: Config, tokenizer: bytes) -> Facts:
    """What a config will cost, worked out without training."""
    code = len(build_script(config, tokenizer))
    budget = config.export.model_budget(code)
    plan = plan_size(config, tokenizer, budget)
    return {
        "parameters": plan.parameters,
        "bytes_code": code,
        "bytes_for_model": budget,
        "bytes_tokenizer": len(pack_tokenizer(tokenizer)),
        "stand_in": None if config.data.path or config.data.tokenizer else config.data.stand_in,
        "bits_per_weight": round(plan.bits, 2),
        "fits": plan.step < COARSEST_STEP,
        "tokens_per_step": config.train.batch_tokens,
        "flops_per_step": config.train.batch_tokens * token_flops(config.stepped, False),
        "flops_per_recurrent_step": config.train.batch_tokens * token_flops(config.stepped, True),
    }
