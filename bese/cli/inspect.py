"""`bese info`, `bese roundtrip-check` and `bese compare`."""

import hashlib
import json
from dataclasses import asdict
from os.path import commonprefix
from typing import Annotated

import typer
from typer import Argument, Option

import bese
from bese.api import shipped_names
from bese.cli.shared import (
    DEFAULT_TOKENIZER,
    AsJson,
    Field,
    Inputs,
    TokenizerName,
    counted,
    printable,
)
from bese.columns import plain_table
from bese.compare.measuring import Measurement, measure
from bese.compare.peers import PREFIXES, load_peer
from bese.data.documents import read_documents
from bese.data.reading.inputs import display_name, expand_inputs
from bese.errors import BeseError
from bese.tokenizers.cute import FIRST_CODE_POINT, CuteTokenizer
from bese.tokenizers.token_names import spell_tokens

SHOWN_FAILURES = 5
EXCERPT = 24  # characters


def info(
    name: Annotated[str | None, Argument(metavar="[NAME|FILE]", help="The tokenizer.")] = None,
    tokenizer: Annotated[str | None, Option(metavar="NAME|FILE", help="The same.")] = None,
    tokens: Annotated[bool, Option("--tokens", help="List every token too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Describe a tokenizer."""
    if name is not None and tokenizer is not None:
        raise BeseError("two tokenizers are named. Name one, or use `bese compare`.")
    loaded = bese.load(
        next(given for given in (name, tokenizer, DEFAULT_TOKENIZER) if given is not None)
    )
    blob = loaded.to_bytes()
    facts = {
        "kind": loaded.kind,
        "vocab_size": loaded.vocab_size,
        "lossless": loaded.lossless,
        "bos_id": loaded.bos_id,
        "longest_token_bytes": int(loaded.token_bytes.max()),
        **(_cute_facts(loaded) if isinstance(loaded, CuteTokenizer) else {}),
        "stored_bytes": len(blob),
        "sha256": hashlib.sha256(blob).hexdigest(),
    }
    texts = spell_tokens(loaded) if tokens else []
    rows = [(token, int(loaded.token_bytes[token]), text) for token, text in enumerate(texts)]
    if as_json:
        listed = [{"id": token, "bytes": size, "text": text} for token, size, text in rows]
        print(json.dumps(facts | ({"tokens": listed} if tokens else {})))
        return
    facts["lossless"] = "yes" if loaded.lossless else "no (lossy)"
    shown = (("no", "yes")[v] if isinstance(v, bool) else str(v) for v in facts.values())
    print(plain_table(list(zip(facts, shown, strict=True)), left=(0, 1)))
    if tokens:
        cells = [
            (str(token), str(size), f'"{printable(text)}"' if text else "(special)")
            for token, size, text in rows
        ]
        print("\n" + plain_table([("id", "bytes", "text"), *cells], left=(2,), least=(5,)))


def _cute_facts(tokenizer: CuteTokenizer) -> dict[str, object]:
    count = len(tokenizer.anchors)
    points = f"U+{FIRST_CODE_POINT:X} to U+{FIRST_CODE_POINT + count - 1:X}" if count else "none"
    return {
        "anchors": count,
        "anchor_code_points": points,
        "join_anchors": tokenizer.join_anchors,
        "merges": len(tokenizer.merges),
    }


def roundtrip_check(
    inputs: Inputs, tokenizer: TokenizerName = DEFAULT_TOKENIZER, field: Field = None
) -> None:
    """Check that each document comes back exactly. The status is 1 if one does not."""
    loaded = bese.load(tokenizer)
    documents = failed = size = counted_size = 0
    for path in expand_inputs(inputs):
        for number, document in enumerate(read_documents([path], field), 1):
            data = document.encode()
            ids = loaded.encode(data)
            restored = loaded.decode_bytes(ids)
            documents, size = documents + 1, size + len(data)
            counted_size += int(loaded.token_bytes[ids].sum())
            if restored != data:
                failed += 1
                if failed <= SHOWN_FAILURES:
                    place = f"{printable(display_name(path))}, document {number}"
                    print(f"{place}, {_first_change(document, restored.decode(errors='replace'))}")
    print(
        f"{documents - failed:,} of {counted(documents, 'document')} restored. "
        f"The text has {counted(size, 'byte')}, and its tokens count for {counted_size:,}."
    )
    if failed:
        raise typer.Exit(1)


def _first_change(before: str, after: str) -> str:
    place = len(commonprefix([before, after]))  # noqa: RUF071 (these are not paths)
    window = slice(place, place + EXCERPT)
    return f"character {place + 1}: {before[window]!r} came back as {after[window]!r}"


def compare(
    inputs: Inputs,
    tokenizer: Annotated[
        list[str] | None,
        Option(
            metavar="NAME|FILE",
            help="Give it once for each. Also takes tiktoken:ENCODING and hf:MODEL. "
            "By default, the shipped ones.",
        ),
    ] = None,
    field: Field = None,
    width: Annotated[int, Option(metavar="N", help="The model's width, for the embedding.")] = 512,
    as_json: AsJson = False,
) -> None:
    """Compare tokenizers on your text."""
    if width < 1:
        raise BeseError(f"--width {width} is impossible. Give the model's width, such as 512.")
    loaded = [
        (name, load_peer(name) if name.startswith(PREFIXES) else bese.load(name))
        for name in tokenizer or shipped_names()
    ]
    documents = list(read_documents(inputs, field))
    rows = [measure(name, candidate, documents, width) for name, candidate in loaded]
    if as_json:
        print(json.dumps([asdict(row) for row in rows]))
        return
    print(_table(rows))
    print(
        f"\n{counted(rows[0].bytes, 'byte')} of text. "
        f"The embedding is INT8 at width {width}, before compression."
    )


def _table(rows: list[Measurement]) -> str:
    cells = [["tokenizer", "vocabulary", "bytes/token", "restored", "MB/s", "embedding bytes"]]
    cells += [
        [
            printable(row.name) + ("" if row.lossless else " (lossy)"),
            f"{row.vocab_size:,}",
            "-" if row.bytes_per_token is None else f"{row.bytes_per_token:.3f}",
            f"{row.restored:,}/{row.documents:,}",
            f"{row.megabytes_per_second:.1f}",
            f"{row.embedding_bytes:,}",
        ]
        for row in rows
    ]
    return plain_table(cells)
