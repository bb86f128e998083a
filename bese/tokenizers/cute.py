"""A CUTE tokenizer. Its ids are the special tokens, the 256 bytes, the anchors and the merges."""

import re
import threading
from collections.abc import Callable, Sequence

import numpy as np

from bese.alphabets.alphabet import BOS
from bese.alphabets.code_words import ANCHOR
from bese.errors import BeseError
from bese.tokenizers.bpe import Merges, count_token_bytes
from bese.tokenizers.contract import Tokenizer
from bese.tokenizers.envelope import seal

SPECIALS = ("<|pad|>", "<|startoftext|>", "<|endoftext|>")
# A build puts this in no token, so none has a special token's name, which other formats go by.
SPECIAL_OPENING = "<|"
FIRST_CODE_POINT = 0xF0000  # its private-use plane has room for more anchors than there are ids
LONGEST_TOKEN = 256  # bytes


class CuteTokenizer(Tokenizer):
    """Loading, saving and decoding need only numpy. The compiled loops load on first use."""

    def __init__(
        self, specials: Sequence[str], anchors: Sequence[str], merges: Merges, join_anchors: bool
    ) -> None:
        self.specials, self.anchors = tuple(specials), tuple(anchors)
        self.join_anchors = join_anchors
        self._pieces = _checked_pieces(self.specials, self.anchors, merges, join_anchors)
        super().__init__("cute", True, BOS, list(map(len, self._pieces)))
        self.merges = np.array(merges, np.uint16).reshape(-1, 2)
        self._engine: Callable[[list[bytes]], np.ndarray] | None = None
        self._lock = threading.Lock()

    def to_bytes(self) -> bytes:
        merges = self.merges.tolist()
        try:
            _checked_pieces(self.specials, self.anchors, merges, self.join_anchors)
        except BeseError as error:
            raise BeseError(f"this tokenizer cannot be saved: {error}.") from None
        return seal(
            {
                "kind": self.kind,
                "specials": self.specials,
                "join_anchors": self.join_anchors,
                "anchors": list(enumerate(self.anchors, FIRST_CODE_POINT)),
                "merges": merges,
            }
        )

    def _encode(self, documents: list[bytes]) -> np.ndarray:
        with self._lock:
            if self._engine is None:
                from bese.bpe.backtracking import build_backtracker
                from bese.bpe.substitution import build_substitution

                first = build_substitution(self.anchors, len(self.specials))
                second = build_backtracker(self.vocab_size - len(self.merges), self.merges)
                self._engine = lambda batch: second.encode(first.apply(batch))
        return self._engine(documents)

    def _decode(self, ids: np.ndarray) -> bytes:
        return b"".join(map(self._pieces.__getitem__, ids.tolist()))


def check_specials(specials: Sequence[str]) -> None:
    for place, name in enumerate(specials):
        if not re.fullmatch(r"<\|[!-~]+\|>", name) or name in specials[:place]:
            raise BeseError(
                f"special_tokens has {name!r:.60}, which is not a new name of the form <|name|>"
            )


def _checked_pieces(
    specials: tuple[str, ...], anchors: tuple[str, ...], merges: Merges, join_anchors: bool
) -> list[bytes]:
    """The text of each token, once the invariants are seen to hold."""
    check_specials(specials)
    if specials[: len(SPECIALS)] != SPECIALS:
        raise BeseError(f"its special tokens do not begin with {', '.join(SPECIALS)}")
    for word in anchors:
        if not ANCHOR.fullmatch(word) or len(word) > LONGEST_TOKEN:
            raise BeseError(f"the anchor {word!r:.60} is neither a word nor an operator")
    if len(set(anchors)) < len(anchors):
        raise BeseError("an anchor has more than one token")
    pieces = [b""] * len(specials) + [bytes([byte]) for byte in range(256)]
    held = [0] * len(pieces) + [1] * len(anchors)
    pieces += map(str.encode, anchors)
    text_symbols = range(len(specials), len(pieces))
    if max(count_token_bytes(list(map(len, pieces)), text_symbols, merges)) > LONGEST_TOKEN:
        raise BeseError(f"a token is longer than {LONGEST_TOKEN} bytes")
    for left, right in merges:
        pieces.append(pieces[left] + pieces[right])
        held.append(held[left] + held[right])
    if max(held) > 1 and join_anchors is not True:
        raise BeseError(f"token {held.index(2)} joins two anchors")
    if clash := set(map(str.encode, specials)).intersection(pieces):
        raise BeseError(f"a merge spells the special token {min(clash).decode()}")
    return pieces
