"""Named arrays and a JSON header in one checked file. Model files and checkpoints use it.

Layout: 8 bytes of magic, the version and the header's length as little-endian uint32, the
header, the arrays in the header's order, and the SHA-256 of all that came before.

Reading it stands here because a model file is also a tokenizer file. The codecs of the weights, and
writing, are in model/export/archive.py.
"""

import hashlib
import json
import lzma
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from bese.archive.tokenizer_form import STREAM_FILTERS, unpack_tokenizer
from bese.errors import BeseError, first_line, is_out_of_memory
from bese.text_files import conforms, refuse_lfs_pointer, shallow

ARCHIVE_PREFIX = struct.Struct("<8sII")
DIGEST_BYTES = 32
MAX_HEADER_BYTES = 2**20
# What code raises when its input has other keys, types or shapes than it expects.
MALFORMED = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError


def read_header(stored: bytes | memoryview) -> dict[str, Any]:
    reader = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=STREAM_FILTERS)
    return shallow(json.loads, reader.decompress(stored, MAX_HEADER_BYTES))


class StoredArray(NamedTuple):
    data: memoryview
    codec: str
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class Container:
    noun: str
    magic: bytes
    version: int

    def open(self, blob: bytes, source: str) -> tuple[dict[str, Any], dict[str, StoredArray]]:
        """The header's `meta`, and the arrays as they are stored."""
        refuse_lfs_pointer(blob, source)
        if not blob.startswith(self.magic):
            raise BeseError(f"{source} is not a bese {self.noun}. Check the path.")
        body = memoryview(blob)[:-DIGEST_BYTES]
        if len(body) < ARCHIVE_PREFIX.size or hashlib.sha256(body).digest() != blob[-DIGEST_BYTES:]:
            raise self.damaged(source, "its checksum does not match, so it was cut or altered")
        _, version, header_bytes = ARCHIVE_PREFIX.unpack_from(body)
        if version > self.version:
            raise BeseError(f"{source} is a {self.noun} of version {version}. Upgrade bese.")
        start, arrays = ARCHIVE_PREFIX.size + header_bytes, {}
        with self.reading(source):
            header = read_header(body[ARCHIVE_PREFIX.size : start])
            for name, codec, dtype, shape, size in header["arrays"]:
                if not (conforms(name, str) and conforms(size, int)):
                    raise ValueError("an array has no name or length")
                arrays[name] = StoredArray(body[start : start + size], codec, dtype, shape)
                start += size
            return header["meta"], arrays

    @contextmanager
    def reading(self, source: str) -> Iterator[None]:
        """What goes wrong in the block is the fault of the file."""
        try:
            yield
        except (*MALFORMED, lzma.LZMAError, zlib.error, struct.error) as error:
            if isinstance(error, BeseError) or is_out_of_memory(error):
                raise
            cause = f"its contents are malformed ({first_line(error):.200})"
            raise self.damaged(source, cause) from error

    def damaged(self, source: str, cause: str) -> BeseError:
        return BeseError(f"{source} is a damaged {self.noun}: {cause}. Use an intact copy.")


MODEL_FILE = Container("model file", b"BESEMODL", 4)
MODEL_NAME = "model.bin"  # in the folder of a run or a submission


def stored_tokenizer(blob: bytes, source: str) -> bytes:
    """Of any model file, whatever network made it."""
    arrays = MODEL_FILE.open(blob, source)[1]
    if "tokenizer" not in arrays:
        raise MODEL_FILE.damaged(source, "it has no tokenizer")
    with MODEL_FILE.reading(source):
        (size,) = arrays["tokenizer"].shape
        return unpack_tokenizer(bytes(arrays["tokenizer"].data), size)
