"""The challenge's normalisation rules, in the compiled form that a SentencePiece model holds.

That form is the size of a trie in four bytes, the trie, and the replacements, each closed by a NUL.
The trie is a double array of uint32 units. The child for a byte is at `base ^ byte`, where a unit's
base is its place XOR its offset, and is there only if its label is that byte.
"""

import io
from collections.abc import Iterator

import numpy as np
import sentencepiece

TRAINER_SPEC, NORMALIZER_SPEC = 2, 3  # field numbers in the model's protobuf
CHARSMAP = 2  # and in its normaliser's
# Newer releases of sentencepiece have rules for these. The challenge's model leaves them alone.
UNTOUCHED = "\u061c\ua7f1"

VALUE = 1 << 31  # this unit is no child: its other bits say where a replacement starts
LABEL = VALUE | 0xFF
ENDS_RULE = 1 << 8  # the unit at this one's base is a value


def offset(unit: int) -> int:
    return unit >> 10 << (unit >> 6 & 8)


def fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Of a protobuf, as long as each is a key, a length, and that many bytes."""
    stream = io.BytesIO(message)

    def varint() -> int:
        value = shift = 0
        while (byte := stream.read(1)) >= b"\x80":
            value, shift = value | (byte[0] & 0x7F) << shift, shift + 7
        return value | int.from_bytes(byte) << shift

    while key := varint():
        yield key >> 3, stream.read(min(varint(), len(message)))


def _rules_of(model: bytes) -> bytes:
    spec = dict(fields(model))[NORMALIZER_SPEC]
    return next(value for number, value in fields(spec) if number == CHARSMAP)


def _parts(rules: bytes) -> tuple[np.ndarray, bytes]:
    end = 4 + int.from_bytes(rules[:4], "little")
    return np.frombuffer(rules[4:end], "<u4").copy(), rules[end:]


def with_challenge_rules(model: bytes) -> bytes:
    """A model that has the library's `nmt_nfkc`, less each rule that starts with an UNTOUCHED."""
    rules = _rules_of(model)
    units, replacements = _parts(rules)
    for character in UNTOUCHED:
        place = 0
        for byte in character.encode():
            place ^= offset(int(units[place])) ^ byte
            if int(units[place]) & LABEL != byte:
                break
        else:
            units[place] = VALUE
    return model.replace(rules, rules[:4] + units.tobytes() + replacements)


def challenge_model() -> bytes:
    """A model that is of use only for its rules."""
    model = io.BytesIO()  # learning one is the only way to the rules that every release has
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a"]),
        model_writer=model,
        model_type="char",
        normalization_rule_name="nmt_nfkc",
        num_threads=1,
        minloglevel=3,
    )
    return with_challenge_rules(model.getvalue())


def challenge_rules() -> tuple[np.ndarray, np.ndarray]:
    """The trie's units, and the bytes of the replacements."""
    units, replacements = _parts(_rules_of(challenge_model()))
    return units, np.frombuffer(replacements, np.uint8)
