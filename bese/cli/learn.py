"""`bese learn`."""

import sys
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from typer import Option

import bese
from bese.cli import shared
from bese.cli.shared import Field, Inputs, counted, printable
from bese.data.documents import read_documents
from bese.errors import BeseError
from bese.tokenizers.contract import MAX_VOCAB_SIZE
from bese.tokenizers.learning import BASE_SIZES, OnMerge
from bese.tokenizers.token_names import TokenNames, spell_tokens

DEFAULT_SIZES = {"bese": 288, "bese-lossy": 288}
OTHER_DEFAULT_SIZE = 1024


def learn(
    inputs: Inputs,
    out: Annotated[Path, Option(metavar="FILE", help="The tokenizer file to write.")],
    kind: Annotated[str, Option(metavar="|".join(BASE_SIZES), help="The alphabet.")] = "bese",
    vocab_size: Annotated[
        int | None,
        Option(metavar="N", help="Tokens in all. By default 288 for bese and bese-lossy, or 1024."),
    ] = None,
    merges: Annotated[
        int | None, Option(metavar="N", help="The number of merges, in place of --vocab-size.")
    ] = None,
    field: Field = None,
    show_merges: Annotated[
        bool, Option("--show-merges", help="Print each merge and how often its pair stood.")
    ] = False,
    show_text: Annotated[
        str | None,
        Option(metavar="FIRST:END", help="Print these tokens of the segmented text, such as 0:50."),
    ] = None,
) -> None:
    """Learn a tokenizer from text."""
    size = _vocab_size(kind, vocab_size, merges)
    window = _window(show_text)
    if kind == "sentencepiece" and (show_merges or merges is not None):
        raise BeseError(
            "SentencePiece keeps its merges to itself. Leave out --merges and --show-merges."
        )
    if out.is_dir():
        raise BeseError(f"--out {out} is a folder. Name a file to write.")
    shared.refuse_overwriting(out, inputs)

    documents = read_documents(inputs, field)
    kept = list(documents) if show_text else []
    on_merge = _merge_printer(kind) if show_merges else None
    tokenizer = bese.learn(kept or documents, kind, size, on_merge)
    tokenizer.save(out)
    if show_text:
        names = spell_tokens(tokenizer)
        ids = chain.from_iterable(map(tokenizer.encode, kept))
        print(" ".join(_shown(names[token]) for token in islice(ids, window.start, window.stop)))
    note = f" The text has too few pairs for {size:,}." if tokenizer.vocab_size < size else ""
    form = "lossless" if tokenizer.lossless else "lossy"
    tokens = counted(tokenizer.vocab_size, "token")
    print(f"Wrote {printable(str(out))}: {kind}, {tokens}, {form}.{note}", file=sys.stderr)


def _shown(name: str) -> str:
    return printable(name).replace(" ", "␣")


def _merge_printer(kind: str) -> OnMerge:
    names = TokenNames(kind)

    def show(left: int, right: int, count: int) -> None:
        token = names.add(left, right)
        one, other, both = (_shown(names[part]) for part in (left, right, token))
        print(f"{token}: {one} + {other} -> {both} ({count:,})", flush=True)

    return show


def _vocab_size(kind: str, vocab_size: int | None, merges: int | None) -> int:
    if merges is None:
        return DEFAULT_SIZES.get(kind, OTHER_DEFAULT_SIZE) if vocab_size is None else vocab_size
    if vocab_size is not None:
        raise BeseError("--merges and --vocab-size say the same thing. Give one of them.")
    base = BASE_SIZES.get(kind, 0)
    if not 0 <= merges <= MAX_VOCAB_SIZE - base:
        raise BeseError(f"--merges {merges} is impossible. Give 0 to {MAX_VOCAB_SIZE - base}.")
    return base + merges


def _window(text: str | None) -> slice:
    if text is None:
        return slice(0)
    first, _, end = text.rpartition(":")
    if not ((first or "0").isdecimal() and end.isdecimal() and int(first or 0) < int(end)):
        raise BeseError(f"--show-text {text!r} is not a range of tokens. Give one such as 0:50.")
    return slice(int(first or 0), int(end))
