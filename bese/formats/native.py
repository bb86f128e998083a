"""Our own JSON files, and the one that BESE was published with."""

from typing import Any

from bese.alphabets import bese
from bese.alphabets.kinds import alphabet_of
from bese.errors import BeseError
from bese.tokenizers.bpe import BpeTokenizer
from bese.tokenizers.contract import MAX_VOCAB_SIZE, Tokenizer
from bese.tokenizers.envelope import Unsupported, check_seal
from bese.tokenizers.renumbered import RenumberedTokenizer


def read_native(content: dict[str, Any]) -> Tokenizer:
    check_seal(content)
    if alphabet := alphabet_of(content):
        return BpeTokenizer(alphabet, content["merges"])
    match content["kind"]:
        case "gpt2":
            return _read_renumbered(content)
        case "cute":
            return _read_cute(content)
        case kind:
            raise Unsupported(f"this release does not know the kind {kind!r:.40}. Upgrade bese.")


def _read_cute(content: dict[str, Any]) -> Tokenizer:
    from bese.tokenizers.cute import FIRST_CODE_POINT, CuteTokenizer

    for expected, (point, word) in enumerate(content["anchors"], FIRST_CODE_POINT):
        if point != expected:
            raise BeseError(f"the anchor {word!r:.60} does not have U+{expected:X}")
    anchors = [word for _, word in content["anchors"]]
    return CuteTokenizer(content["specials"], anchors, content["merges"], content["join_anchors"])


def _read_renumbered(content: dict[str, Any]) -> Tokenizer:
    if sum(abs(count) for _, count in content["id_runs"]) > MAX_VOCAB_SIZE:
        raise BeseError(f"it has more than {MAX_VOCAB_SIZE:,} tokens")
    return RenumberedTokenizer(
        content["merges"],
        [token for first, count in content["id_runs"] for token in range(first, first + count)],
        {token: bytes.fromhex(piece) for token, piece in content["unmerged"]},
        content["vocab_size"],
        content["split_words"],
    )


def read_published(content: dict[str, Any]) -> Tokenizer:
    expected = {
        "version": 2,
        "base_vocab_size": bese.SIZE,
        "single_letters": bese.SINGLE_LETTERS,
        "groups": list(bese.GROUPS),
    }
    for key, value in expected.items():
        if content[key] != value:
            raise Unsupported(
                f"its {key} is {content[key]!r:.60}, and that of BESE v5.3 is {value!r}. "
                "Learn the merges again with `bese learn --kind bese-lossy`."
            )
    ids = [token for _, token in content["merges"]]
    if ids != list(range(bese.SIZE, content["vocab_size"])):
        raise BeseError(f"its merges do not make each id from {bese.SIZE} to the last in turn")
    return BpeTokenizer(bese.lossy_alphabet(), [pair for pair, _ in content["merges"]])
