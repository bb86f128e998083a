"""Which runs are one recipe: the same code, and the same settings but for the free ones."""

import hashlib
import json
import re
from collections.abc import Iterable

from model.settings import Settings

# Settings that change how a run is carried out, not what it learns or scores.
FREE_SETTINGS = (
    "data.",
    "train.compile",
    "train.threads",
    "train.micro_batch_tokens",
    "train.log_every",
    "train.val_every",
    "train.checkpoint_every",
    "eval.batch_tokens",
)


def binding(settings: Settings) -> Settings:
    """Those that all seeds of a recipe share."""
    return {k: v for k, v in settings.items() if not k.startswith((*FREE_SETTINGS, "train.seed"))}


def sources_digest(script: bytes) -> str:
    """Of a script without its settings."""
    return hashlib.sha256(re.sub(rb'(?s)\nCONFIG = """.*?"""', b"", script, count=1)).hexdigest()


def recipe_digest(script: bytes, settings: Settings, trained_by: Iterable[str] = ()) -> str:
    """`trained_by` has the digests of the sources that trained: `export` may bring other ones."""
    own = sources_digest(script)
    parts = [own, sorted({*trained_by} - {own}), binding(settings)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
