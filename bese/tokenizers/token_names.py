"""Tokens written out for people to read."""

from bese.alphabets import bese
from bese.alphabets.bytewise import SPECIALS
from bese.tokenizers.bpe import BpeTokenizer
from bese.tokenizers.contract import Tokenizer
from bese.tokenizers.pieces import PieceDecoder

END_OF_WORD = "</w>"

_BESE_SYMBOLS = {code[0]: bytes([byte]) for byte, code in bese.NAMED.items() if len(code) == 1}
_BESE_SYMBOLS[bese.OTHER] = b"<other>"
for _index in range(len(bese.GROUPS)):
    _BESE_SYMBOLS[bese.FIRST_GROUP + _index] = b"<g%d>" % (_index + 1)
    _BESE_SYMBOLS[bese.FIRST_POSITION + _index] = b"<p%d>" % (_index + 1)
_GROUP_LETTERS = {
    _BESE_SYMBOLS[code[0]] + _BESE_SYMBOLS[code[1]]: bytes([byte])
    for byte, code in bese.NAMED.items()
    if len(code) == 2
}
_CASE_MARKS = {
    "bese": {bese.CAPITAL: b"<cap>"},
    "bese-words": {bese.CAPITAL: b"<cap>", bese.ALL_CAPITALS: b"<caps>"},
    "bese-lossy": {},
}


class TokenNames:
    """The names of a BPE vocabulary as it grows. A symbol that is no text shows as `<name>`."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        if kind in _CASE_MARKS:
            symbols = _BESE_SYMBOLS | _CASE_MARKS[kind]
            self._pieces = [symbols.get(symbol, b"") for symbol in range(max(symbols) + 1)]
        else:
            self._pieces = [b""] * SPECIALS + [bytes([byte]) for byte in range(256)]

    def add(self, left: int, right: int) -> int:
        self._pieces.append(self._pieces[left] + self._pieces[right])
        return len(self._pieces) - 1

    def __getitem__(self, token: int) -> str:
        piece = self._pieces[token]
        if self._kind == "classic":  # a `</w>` of the text can never pass for the mark
            piece = piece.replace(b"<", b"<<").replace(b" ", END_OF_WORD.encode())
        elif self._kind != "bytes":
            for symbols, letter in _GROUP_LETTERS.items():
                piece = piece.replace(symbols, letter)
        return piece.decode(errors="backslashreplace")


def spell_tokens(tokenizer: Tokenizer) -> list[str]:
    """The name of each token. Those of special tokens are empty."""
    tokens = range(tokenizer.vocab_size)
    if tokenizer.kind == "sentencepiece":  # decoding a lone piece could take its space for a dummy
        pieces = PieceDecoder(tokenizer.to_bytes(), "the tokenizer").pieces
        return [piece.decode(errors="backslashreplace") for piece in pieces]
    if not isinstance(tokenizer, BpeTokenizer):
        return [
            tokenizer.decode_bytes([token]).decode(errors="backslashreplace") for token in tokens
        ]
    names = TokenNames(tokenizer.kind)
    for left, right in tokenizer.merges.tolist():
        names.add(left, right)
    return [names[token] for token in tokens]
