"""`bese encode` and `bese decode`."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

import bese
from bese.cli import shared
from bese.cli.shared import DEFAULT_TOKENIZER, Field, Inputs, Out, TokenizerName
from bese.data.documents import read_documents
from bese.data.reading.inputs import as_text, display_name, expand_inputs, open_input
from bese.data.reading.json_text import InvalidJson, JsonValues
from bese.errors import BeseError
from bese.tokenizers.texts import batches

BATCH_SIZE = 1 << 22
ID_FORM = (
    "Give one JSON array of ids for each document, such as [5, 17, 40], as `bese encode` does."
)


def encode(
    inputs: Inputs,
    tokenizer: TokenizerName = DEFAULT_TOKENIZER,
    field: Field = None,
    out: Out = None,
) -> None:
    """Print one JSON array of ids for each document."""
    shared.refuse_overwriting(out, inputs)
    loaded = bese.load(tokenizer)
    numerals = [b"%d" % token for token in range(loaded.vocab_size)]
    with shared.whole_output(out) as file:
        for batch in batches(read_documents(inputs, field), BATCH_SIZE):
            for ids in loaded.encode_batch(batch):
                file.write(b"[%s]\n" % b",".join([numerals[token] for token in ids.tolist()]))


def decode(
    inputs: Inputs,
    tokenizer: TokenizerName = DEFAULT_TOKENIZER,
    jsonl: Annotated[
        bool, Option("--jsonl", help='Print {"text": ...} for each document.')
    ] = False,
    out: Out = None,
) -> None:
    """Print the text of JSON arrays of ids, with a newline between documents."""
    shared.refuse_overwriting(out, inputs)
    loaded = bese.load(tokenizer)
    on_terminal = out is None and sys.stdout.isatty()
    with shared.whole_output(out) as file:
        for number, (place, ids) in enumerate(_read_ids(inputs)):
            try:
                data = loaded.decode_bytes(ids)
            except BeseError as error:
                raise BeseError(f"{place}: {error}") from None
            if jsonl:
                file.write(json.dumps({"text": data.decode(errors="replace")}).encode() + b"\n")
            elif on_terminal:
                text = data.decode(errors="backslashreplace").replace("\r\n", "\n")
                file.write(shared.printable(text, keep="\n\t").encode() + b"\n")
            else:
                file.write(b"\n" + data if number else data)


def _read_ids(inputs: list[str]) -> Iterator[tuple[str, list[int]]]:
    """Each array of ids and where it stands. An array of arrays is several documents."""
    for path in expand_inputs(inputs):
        with open_input(path) as (head, stream):
            name, values = display_name(path), JsonValues(as_text(head, stream))
            if not values.peek():
                raise BeseError(f"{name} holds no ids. {ID_FORM}")
            while values.peek():
                place = f"{name}, line {values.line()}"
                try:
                    value = values.value()
                except InvalidJson as error:
                    fault = "the array is never closed" if error.cut_short else "not valid JSON"
                    raise BeseError(f"{place}: {fault}. {ID_FORM}") from None
                nested = value if type(value) is list and value and type(value[0]) is list else []
                for ids in nested or [value]:
                    if type(ids) is not list or not set(map(type, ids)) <= {int}:
                        raise BeseError(f"{place}: not an array of whole numbers. {ID_FORM}")
                    yield place, ids
