"""Reading JSON lines in blocks gives the documents and the errors of reading line by line."""

import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bese import BeseError
from bese.data.documents import read_files, read_in_threads
from bese.data.reading import json_blocks, records
from bese.data.reading.inputs import ChunkReader
from bese.tokenizers.texts import to_utf8
from tests.bese.data.support import jsonl, prose, write

TIDY = [
    b'{"text": "plain"}\n',
    b'{"text":""}\r\n',
    b'{"id": 1, "text": "a\\n\\"\\u00e9\\ud83d\\ude42\\u0000", "more": {"text": [1, null]}}\n',
    '{"text": "é日🙂\u2028", "id": "x"}\n'.encode(),
]
ODD = [
    *(b"\n", b" \n", b"null\n", b'"a string"\n', b"[1]\n", b"{}\n", b"{\n", b"}\n", b"{]}\n"),
    *(b'{"text": %s}\n' % value for value in (b"null", b"5", b"true", b"[]", b'{"a": "b"}')),
    *(b'{"text": "%s"}\n' % text for text in (b"\\ud83d", b"\\udc00", b"\xff", b"\t", b"\\q")),
    b'{"text": "\xed\xa0\x80"}\n',
    b'{"text": "a", "text": "b"}\n',
    b'{"text": "a", "\\u0074ext": "b"}\n',
    b'{"Text": "a"}\n',
    b'{"text": "a"} {"text": "b"}\n',
    b'{"text": "a"}\0}\n',
    b'{"text": "a",}\n',
    b'{"text":\n"a"}\n',
    b'\xef\xbb\xbf{"text": "a"}\n',
    b'{"text": "no line end"}',
]


def outcome(documents):
    found = []
    try:
        found.extend(map(to_utf8, documents))
    except BeseError as error:
        found.append(str(error))
    return found


def assert_same(path):
    assert outcome(read_in_threads([path], None, 2, None)) == outcome(read_files([path], None))


@pytest.mark.parametrize("line", ODD)
@pytest.mark.parametrize("block", [1, 1 << 20])
def test_an_odd_line_is_read_or_explained_as_ever(tmp_path, monkeypatch, line, block):
    monkeypatch.setattr(json_blocks, "BLOCK_BYTES", block)
    assert_same(write(tmp_path / "a.jsonl", b"".join([*TIDY, line, *TIDY])))


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TIDY * 20 + ODD), max_size=20), st.integers(1, 200))
def test_any_lines_in_any_blocks(tmp_path_factory, lines, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_blocks, "BLOCK_BYTES", block)
        assert_same(write(tmp_path_factory.getbasetemp() / "lines.jsonl", b"".join(lines)))


def test_tidy_lines_take_the_fast_path():
    tidy = json_blocks.TidyLines(io.BufferedReader(io.BytesIO(b"".join(TIDY))), "text", 2)
    assert [size for _, size in tidy] == list(map(len, TIDY))
    assert not tidy.rest().read()


def test_a_failure_to_read_comes_after_the_lines_before_it():
    def chunks():
        yield TIDY[0] + b'{"te'
        raise OSError("gone")

    tidy = json_blocks.TidyLines(io.BufferedReader(ChunkReader(chunks())), "text", 2)
    assert not list(tidy)
    rest = tidy.rest()
    assert rest.readline() == TIDY[0]
    with pytest.raises(OSError, match="gone"):
        rest.readline()


def test_a_cut_archive_and_a_document_over_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(json_blocks, "BLOCK_BYTES", 5000)
    assert_same(write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(prose(300)))[:-100]))
    monkeypatch.setattr(records, "MAX_DOCUMENT_BYTES", 100)
    assert_same(write(tmp_path / "b.jsonl", jsonl(["short", "long" * 26])))
