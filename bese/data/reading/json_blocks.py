"""JSON lines a block at a time, in threads. pyarrow parses without the GIL, and straight to UTF-8.

It takes only tidy blocks: one object a line, each with the field as a string. From the first other
block on, the caller reads or explains the rest line by line.
"""

import io
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, pairwise

import numpy as np
import pyarrow
import pyarrow.json

from bese.data.reading import records
from bese.data.reading.inputs import ChunkReader
from bese.data.reading.json_text import LONGEST_TIDY_LINE, read_json_lines
from bese.parallel import map_in_order

BLOCK_BYTES = 1 << 20
OPEN, CLOSE, RETURN, NEWLINE = b"{}\r\n"


class TidyLines:
    """Iterate over it for each document with the bytes of its line, then go on with `rest`."""

    def __init__(self, stream: io.BufferedReader, field: str, workers: int) -> None:
        self._stream, self._field, self._workers = stream, field, workers
        self._held: deque[bytes] = deque()  # read from the stream, and not yet handed out
        self._failure: Exception | None = None
        self.lines = 0

    def __iter__(self) -> Iterator[tuple[bytes, int]]:
        results = map_in_order(self._parse, self._blocks(), self._workers, len)
        with closing(results):
            for documents in results:
                if not documents:
                    return
                self._held.popleft()
                self.lines += len(documents)
                yield from documents

    def rest(self) -> io.BufferedReader:
        return io.BufferedReader(ChunkReader(chain(self._held, self._unread())), BLOCK_BYTES)

    def _blocks(self) -> Iterator[bytes]:
        while not self._failure and (block := b"".join(self._parts())):
            self._held.append(block)
            yield block

    def _parts(self) -> Iterator[bytes]:
        """Of the next block. A failure to read waits until all the lines before it are done."""
        try:
            wanted = BLOCK_BYTES
            while wanted and (part := self._stream.read1(wanted)):
                wanted -= len(part)
                yield part
            yield self._stream.readline(LONGEST_TIDY_LINE)
        except Exception as error:
            self._failure = error

    def _unread(self) -> Iterator[bytes]:
        if self._failure:
            raise self._failure
        yield from iter(lambda: self._stream.read1(BLOCK_BYTES), b"")

    def _parse(self, block: bytes) -> list[tuple[bytes, int]]:
        """Nothing, unless the block is tidy."""
        sizes = _object_lines(block)
        if not sizes or max(sizes) > records.MAX_DOCUMENT_BYTES:
            return []
        try:
            schema = pyarrow.schema([(self._field, pyarrow.string())])
            texts = pyarrow.json.read_json(
                pyarrow.BufferReader(block),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(block)),
                pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore"),
                pyarrow.system_memory_pool(),
            )[0].chunk(0)
            texts.validate(full=True)
        except (pyarrow.ArrowException, UnicodeError):
            return []
        if len(texts) != len(sizes) or texts.null_count:
            return []
        _, offsets, data = texts.buffers()
        edges, text = np.frombuffer(offsets, np.int32, len(texts) + 1).tolist(), memoryview(data)
        return list(zip((text[a:b].tobytes() for a, b in pairwise(edges)), sizes, strict=True))


def _object_lines(block: bytes) -> list[int]:
    """The size of each line, if all of them are whole, and open and close with a brace."""
    if not block.endswith(b"\n") or b"\0" in block:
        return []
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data == NEWLINE)
    sizes = np.diff(ends, prepend=-1)
    if (data[ends + 1 - sizes] != OPEN).any():
        return []
    closed = data[ends - 1 - (data[ends - 1] == RETURN)] == CLOSE
    return sizes.tolist() if closed.all() else []


def read_json_blocks(
    head: bytes, stream: io.BufferedReader, name: str, fields: records.Fields, workers: int
) -> Iterator[str | bytes]:
    """The documents of `read_json_lines`, those of tidy blocks in UTF-8."""
    tidy = TidyLines(stream, fields[0], workers)
    if len(fields) == 1:
        yield from (text for text, _ in tidy)
    yield from read_json_lines(head, tidy.rest(), name, fields, tidy.lines)
