"""Turning what callers pass as text into UTF-8, a batch at a time."""

from collections.abc import Iterable, Iterator

from bese.errors import BeseError

Text = str | bytes
LONGEST_DOCUMENT = 250_000_000  # bytes; at eight symbols a byte, positions still fit 31 bits


def to_utf8(text: Text) -> bytes:
    if isinstance(text, str):
        try:
            text = text.encode()
        except UnicodeEncodeError as error:
            raise BeseError(
                f"the text has a lone surrogate (U+{ord(error.object[error.start]):04X}) at "
                f"character {error.start}, which UTF-8 cannot hold. Remove it, or pass bytes."
            ) from None
    elif isinstance(text, (bytes, bytearray, memoryview)):
        text = bytes(text)
    else:
        raise BeseError(f"a document must be str or bytes, not {type(text).__name__}.")
    if len(text) > LONGEST_DOCUMENT:
        raise BeseError(
            f"a document has {len(text):,} bytes, and the limit is {LONGEST_DOCUMENT:,}. "
            "Split it into several documents."
        )
    return text


def batches(texts: Iterable[Text], size: int) -> Iterator[list[Text]]:
    """Whole documents, in order, in lists of about `size` characters."""
    if isinstance(texts, str | bytes):
        raise BeseError("expected a list of documents, and got one text. Put it in a list.")
    batch: list[Text] = []
    filled = 0
    for text in texts:
        batch.append(text)
        filled += 1 + len(text if isinstance(text, (str, bytes)) else to_utf8(text))
        if filled >= size:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch
