"""From a GPT-2-style tokenizer.json to our own form of it, with no encoder.

The packed script holds this, so it stays small. bese.formats explains what is wrong with a file.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bese.alphabets.bytewise import byte_characters
from bese.tokenizers.envelope import seal

FIRST_BYTE = 1  # the engine keeps 0 for itself
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")

Pairs = Sequence[Sequence[int]]


def renumber(content: dict[str, Any]) -> tuple[Pairs, list[int], dict[int, bytes], int, bool]:
    """The arguments of a RenumberedTokenizer."""
    specials = {token["content"]: token["id"] for token in content.get("added_tokens") or []}
    vocab, characters = content["model"]["vocab"], byte_characters()
    numbers = {name: number for number, name in enumerate(characters, FIRST_BYTE)}
    merges = []
    for merge in content["model"]["merges"]:
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        merges.append((numbers[left], numbers[right]))
        numbers[left + right] = FIRST_BYTE + len(numbers)
    byte_of = {name: bytes([byte]) for byte, name in enumerate(characters)}
    unmerged = {
        token: b"".join(byte_of.get(letter) or letter.encode() for letter in name)
        for name, token in vocab.items()
        if name not in numbers and name not in specials and name not in END_OF_TEXT
    }
    known = vocab | specials
    ends = [name for name in (*END_OF_TEXT, *specials) if name in known and name not in numbers]
    ids = [known[ends[0]], *(vocab[name] for name in numbers)]
    size = 1 + max([*vocab.values(), *specials.values()])
    return merges, ids, unmerged, size, content["pre_tokenizer"].get("use_regex", True)


def token_pieces(
    merges: Pairs, ids: Sequence[int], unmerged: Mapping[int, bytes], vocab_size: int
) -> list[bytes]:
    """The text of each public id."""
    pieces = [b"", *(bytes([byte]) for byte in range(256))]
    for left, right in merges:
        pieces.append(pieces[left] + pieces[right])
    texts = dict(zip(ids, pieces, strict=True)) | dict(unmerged)
    return [texts.get(token, b"") for token in range(vocab_size)]


def renumbered_file(
    merges: Pairs, ids: Sequence[int], unmerged: Mapping[int, bytes], size: int, split_words: bool
) -> bytes:
    runs = np.split(np.array(ids), np.flatnonzero(np.diff(ids) != 1) + 1)
    return seal(
        {
            "kind": "gpt2",
            "vocab_size": size,
            "split_words": split_words,
            "id_runs": [[int(run[0]), len(run)] for run in runs],
            "unmerged": [[token, piece.hex()] for token, piece in sorted(unmerged.items())],
            "merges": merges,
        }
    )


class VocabularyDecoder:
    """For shards as llm.c writes them, where the end-of-text token opens each document."""

    kind = "gpt2"

    def __init__(self, blob: bytes) -> None:
        content = json.loads(blob)
        parts = merges, ids, unmerged, size, _ = renumber(content)
        alters_text = content.get("normalizer") or content["pre_tokenizer"]["add_prefix_space"]
        if alters_text or size > 2**16:
            raise ValueError("no plain byte-level BPE of uint16 ids")
        self.pieces = np.array(token_pieces(merges, ids, unmerged, size), object)
        self.blob, self.bos_id = renumbered_file(*parts), ids[0]

    def text(self, ids: Any) -> bytes:
        return b"".join(self.pieces[ids].tolist())

    def normalization(self) -> str:
        return "none"
