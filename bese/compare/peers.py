"""Other libraries' tokenizers, for comparison. Their ids need not fit our shards."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from bese.errors import BeseError, first_line

PREFIXES = ("tiktoken:", "hf:")


@dataclass(frozen=True)
class Peer:
    kind: str
    vocab_size: int
    encode: Callable[[str], Sequence[int]]  # without special tokens
    decode_bytes: Callable[[Any], bytes]


def load_peer(name: str) -> Peer:
    """`tiktoken:ENCODING`, or `hf:` and a model's name, a folder or a tokenizer.json."""
    library, _, wanted = name.partition(":")
    if library == "tiktoken":
        encoding = load_encoding(wanted)
        return Peer(library, encoding.n_vocab, encoding.encode_ordinary, encoding.decode_bytes)
    tokenizer = _load_pretrained(wanted)
    plain = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    return Peer(
        "huggingface",
        len(tokenizer),
        lambda text: tokenizer.encode(text, **plain),
        lambda ids: tokenizer.decode(ids, clean_up_tokenization_spaces=False).encode(),
    )


def load_encoding(name: str) -> Any:
    tiktoken = _optional("tiktoken")
    known = tiktoken.list_encoding_names()
    name = f"{name}_base" if f"{name}_base" in known else name
    if name not in known:
        raise BeseError(f"tiktoken has no encoding {name!r}. Choose one of {', '.join(known)}.")
    try:
        return tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise BeseError(
            f"tiktoken cannot fetch {name} ({type(error).__name__}). "
            "Go online, or point TIKTOKEN_CACHE_DIR at a folder that holds it."
        ) from None


def _load_pretrained(name: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    transformers = _optional("transformers")
    try:
        if Path(name).is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # its Rust core raises the bare class
        raise BeseError(
            f"transformers cannot load the tokenizer {name!r}: {first_line(error)!r:.200}. "
            "Name a model on the Hub, a folder or a tokenizer.json."
        ) from None


def _optional(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError:
        raise BeseError(f"{package} is not installed. Run `pip install {package}`.") from None
