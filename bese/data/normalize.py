"""The normalisations that text may get before it is encoded and counted."""

from collections.abc import Callable, Sequence

from bese.errors import BeseError
from bese.tokenizers.texts import to_utf8

NORMALIZATIONS = ("none", "challenge")


def batch_normalizer(name: str) -> Callable[[Sequence[bytes]], list[bytes]]:
    """For many documents at once, each in UTF-8."""
    if name not in NORMALIZATIONS:
        raise BeseError(f"unknown normalisation {name!r}. Choose none or challenge.")
    return _challenge if name == "challenge" else list


def normalizer(name: str) -> Callable[[str], str]:
    normalize = batch_normalizer(name)
    return lambda text: normalize([to_utf8(text)])[0].decode()


def _challenge(documents: Sequence[bytes]) -> list[bytes]:
    """The text as the challenge's tokenizer sees it: NFKC, with white space collapsed."""
    from bese.data.rewriting import rewrite

    return rewrite(documents)
