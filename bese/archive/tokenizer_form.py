"""A tokenizer file in few bytes: split into streams of like content, each packed by LZMA.

The number of streams tells the form. One is the file itself, as the codec "text" stores it.
"""

import lzma
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

MOST_TOKENIZER_BYTES = 2**24
STREAM_FILTERS = [{"id": lzma.FILTER_LZMA2, "lc": 3, "pb": 0, "dict_size": 2**22}]
MERGES_KEY = b'"merges":[['
SPACE_MARK = "\u2581".encode()
RULES_KEY = b"nfkc\x12"  # the end of a normaliser's name, and the key of its rules


def split_merges(file: bytes) -> list[bytes]:
    """Our JSON: the text around the merges, and a stream for each byte of a pair of uint16."""
    start = file.index(MERGES_KEY) + len(MERGES_KEY)
    end = file.index(b"]]", start)
    ids = np.array([*map(int, file[start:end].replace(b"],[", b",").split(b","))], "<u2")
    return [file[:start] + file[end:], *map(bytes, ids.view(np.uint8).reshape(-1, 4).T.copy())]


def join_merges(rest: bytes, *planes: bytes) -> bytes:
    pairs = struct.iter_unpack("<HH", bytes(b for row in zip(*planes, strict=True) for b in row))
    return rest.replace(MERGES_KEY, MERGES_KEY + b"],[".join(b"%d,%d" % p for p in pairs), 1)


def piece_record(text: bytes, rank: int) -> bytes:
    """The protobuf of an ordinary piece of a SentencePiece BPE, whose score is minus its rank."""
    return b"\n%c\n%c%s\x15%s" % (len(text) + 7, len(text), text, struct.pack("<f", -float(rank)))


def split_pieces(file: bytes) -> list[bytes]:
    """SentencePiece: the pieces' texts, the trie of its normaliser by fields, and the rest."""
    start = end = 0
    texts: list[bytes] = []
    while file.startswith(b"\n", end):
        record = file[end : end + 2 + file[end + 1]]
        if record == piece_record(record[4:-5], len(texts)):
            texts.append(record[4:-5].replace(SPACE_MARK, b" "))
        elif texts:
            break
        end += len(record)
        start = start if texts else end  # the special and byte pieces come first
    trie = trie_end = len(file)
    if RULES_KEY in file[end:]:  # three bytes of length follow it, and then the trie's size
        trie = file.index(RULES_KEY, end) + len(RULES_KEY) + 7
        trie_end = trie + int.from_bytes(file[trie - 4 : trie], "little")
    units = np.frombuffer(file[trie:trie_end], "<u4")
    leaf = units >= 2**31
    # A node holds where its children are, XOR its own place. They were laid out in rising order.
    places = (units >> 10 ^ np.arange(len(units), dtype="<u4"))[~leaf]
    fields = (
        (units >> 8 & 3 | 4).astype(np.uint8) * ~leaf,
        units[~leaf].astype(np.uint8),
        np.diff(places, prepend=np.uint32(0)),
        np.diff(units[leaf], prepend=np.uint32(0)),
    )
    around = file[:start], file[end:trie], file[trie_end:]
    return [*around, b"\n".join(texts), *(field.tobytes() for field in fields)]


def join_pieces(first: bytes, second: bytes, last: bytes, texts: bytes, *trie: bytes) -> bytes:
    pieces = texts.replace(b" ", SPACE_MARK).split(b"\n")
    flags, labels = (np.frombuffer(each, np.uint8).astype("<u4") for each in trie[:2])
    places, values = (np.frombuffer(each, "<u4").cumsum(dtype="<u4") for each in trie[2:])
    units, nodes = np.zeros_like(flags), np.flatnonzero(flags)
    units[nodes] = (places ^ nodes) << 10 | (flags[nodes] & 3) << 8 | labels
    units[flags == 0] = values
    records = b"".join(map(piece_record, pieces, range(len(pieces))))
    return first + records + second + units.tobytes() + last


JOINS: dict[int, Callable[..., bytes]] = {1: bytes, 5: join_merges, 8: join_pieces}


def pack_streams(streams: Sequence[bytes]) -> bytes:
    return b"".join(lzma.compress(s, lzma.FORMAT_RAW, filters=STREAM_FILTERS) for s in streams)


@lru_cache(4)  # the search for a step asks again for each try
def pack_tokenizer(file: bytes) -> bytes:
    """The smallest of the forms that give back these very bytes."""
    forms = [pack_streams([file])]
    for split in (split_merges, split_pieces):
        with suppress(ValueError, IndexError, OverflowError):  # a file of another kind
            form = pack_streams(split(file))
            forms += [form] * (unpack_tokenizer(form, len(file)) == file)
    return min(forms, key=len)


def unpack_tokenizer(stored: bytes, size: int) -> bytes:
    """Raises ValueError or LZMAError unless `stored` gives `size` bytes."""
    streams: list[bytes] = []
    while stored and len(streams) < max(JOINS) and size <= MOST_TOKENIZER_BYTES:
        reader = lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=STREAM_FILTERS)
        streams.append(reader.decompress(stored, max(size, 0) + 1))
        stored = reader.unused_data
    with suppress(KeyError, OverflowError):
        if len(file := JOINS[len(streams)](*streams)) == size and reader.eof:
            return file
    raise ValueError("the tokenizer is not whole")
