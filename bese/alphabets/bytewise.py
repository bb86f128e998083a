"""Alphabets with one symbol for each byte."""

from dataclasses import replace

from bese.alphabets.alphabet import Alphabet

SPECIALS = 4  # pad, bos, eos and unk, as in the challenge


def byte_alphabet(specials: int = SPECIALS) -> Alphabet:
    """Bytes after the special ids, with merges kept inside GPT-2's words."""
    spellings = tuple((specials + byte,) for byte in range(256))
    return Alphabet("bytes", spellings, (0,) * specials + (1,) * 256, split="words")


def classic_alphabet() -> Alphabet:
    """Lower-cased words, each closed by an end-of-word mark.

    The mark is the symbol of the space. No word holds a space, so no text can imitate the mark.
    """
    return replace(byte_alphabet(), kind="classic", split="after-space", normalize=_mark_words)


def _mark_words(document: bytes) -> bytes:
    words = document.decode(errors="surrogateescape").lower().split()
    return " ".join([*words, ""]).encode(errors="surrogateescape")


def byte_characters() -> list[str]:
    """The visible character that GPT-2-style files write for each byte."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = iter(range(0x100, 0x200))
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]
