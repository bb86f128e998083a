"""The alphabet that a tokenizer file names."""

from typing import Any

from bese.alphabets.alphabet import Alphabet
from bese.alphabets.bese import lossless_alphabet, lossy_alphabet, words_alphabet
from bese.alphabets.bytewise import byte_alphabet, classic_alphabet


def alphabet_of(content: dict[str, Any]) -> Alphabet | None:
    """None for a kind that is more than an alphabet and merges."""
    match content["kind"]:
        case "bese":
            return lossless_alphabet(content["code_lengths"])
        case "bese-words":
            return words_alphabet(content["code_lengths"])
        case "bese-lossy":
            return lossy_alphabet()
        case "bytes":
            return byte_alphabet()
        case "classic":
            return classic_alphabet()
    return None
