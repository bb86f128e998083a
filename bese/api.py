"""The three ways to get a tokenizer: from a file, from bytes, or from text."""

import os
import re
from pathlib import Path

from bese.archive.container import MODEL_FILE, MODEL_NAME
from bese.errors import BeseError
from bese.formats import parse_tokenizer
from bese.tokenizers.contract import Tokenizer
from bese.tokenizers.learning import learn

__all__ = ["Tokenizer", "learn", "load", "loads"]

PRETRAINED = Path(__file__).with_name("pretrained")
IN_FOLDER = ("cute.json", "tokenizer.json", "tokenizer.model", MODEL_NAME)
LARGEST_FILE = 1 << 27  # far above any tokenizer; a shard or corpus named by mistake is not read


def shipped_names() -> list[str]:
    """In natural order: bese288 comes before bese1024, and that before bese-words1024."""
    names = (path.stem for path in PRETRAINED.glob("*.json"))
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda size: f" {size[0]:0>9}", name))


def load(name_or_path: str | os.PathLike[str]) -> Tokenizer:
    """A shipped tokenizer by name, or the one in a file or a folder.

    The file may be ours, a model file, the published BESE JSON, a SentencePiece model or a
    GPT-2-style tokenizer.json. The folder may be a run's. A shipped name wins over a file of that
    name; write `./bese288` for the file.
    """
    names = shipped_names()
    path = PRETRAINED / f"{name_or_path}.json" if name_or_path in names else Path(name_or_path)
    if name_or_path == "":
        raise BeseError(
            f"the tokenizer's name is empty. Name a file, or one of {', '.join(names)}."
        )
    try:
        path = next((path / name for name in IN_FOLDER if (path / name).is_file()), path)
        if path.is_dir():
            raise BeseError(
                f"the folder {path} holds no tokenizer and no {MODEL_NAME}. Name a tokenizer file, "
                f"a model file, one finished run, or one of {', '.join(names)}."
            )
        with path.open("rb") as file:
            blob = file.read(LARGEST_FILE + 1)
            if blob.startswith(MODEL_FILE.magic):
                return parse_tokenizer(blob + file.read(), str(path))
    except OSError as error:
        raise BeseError(
            f"cannot read the tokenizer {name_or_path}: {error.strerror}. "
            f"Name a tokenizer file, or one of {', '.join(names)}."
        ) from None
    if len(blob) > LARGEST_FILE:
        raise BeseError(f"{path} is too large to be a tokenizer. Name a tokenizer file.")
    return parse_tokenizer(blob, str(path))


def loads(blob: bytes) -> Tokenizer:
    """The tokenizer in `blob`: what `Tokenizer.to_bytes` gave, or any file that `load` reads."""
    return parse_tokenizer(bytes(blob), "the tokenizer")


Tokenizer.unpickle = loads  # stored pickles name this function, so it stays in this module
