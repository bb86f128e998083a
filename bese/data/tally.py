"""What a manifest says of the validation text, and the one test of whether it is the challenge's.

That test cannot be a proof: of the challenge's 50,000 documents, we know the first 200.
"""

import hashlib
import zlib
from typing import Any

from bese.data.manifest import framed_text
from bese.data.official import (
    OFFICIAL_KNOWN_DIGEST,
    OFFICIAL_KNOWN_DOCUMENTS,
    OFFICIAL_VAL_BYTES,
    OFFICIAL_VAL_DOCUMENTS,
)

LEAST_BITS = 3  # a byte, packed as below. Samples of web text take 3.5 to 3.9, and filler less.


def has_official_counts(documents: int, size: int) -> bool:
    return (documents, size) == (OFFICIAL_VAL_DOCUMENTS, OFFICIAL_VAL_BYTES)


class TextTally:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.documents = self.size = self.packed = 0
        self.opens_officially = False
        self.sentences: set[int] = set()

    def add(self, text: bytes) -> None:
        self.digest.update(framed_text(text))
        self.documents += 1
        self.size += len(text)
        if self.documents == OFFICIAL_KNOWN_DOCUMENTS:
            self.opens_officially = self.digest.hexdigest() == OFFICIAL_KNOWN_DIGEST
        if self.opens_officially or self.documents < OFFICIAL_KNOWN_DOCUMENTS:
            new = [part for part in text.split(b". ") if hash(part) not in self.sentences]
            self.sentences.update(map(hash, new))
            self.packed += len(zlib.compress(b"".join(new), 1))

    def facts(self) -> dict[str, Any]:
        """`official` is there only if it is true."""
        facts: dict[str, Any] = {"documents": self.documents, "bytes": self.size}
        facts["text_sha256"] = self.digest.hexdigest()
        varied = 8 * self.packed >= LEAST_BITS * self.size
        if self.opens_officially and varied and has_official_counts(self.documents, self.size):
            facts["official"] = True
        return facts
