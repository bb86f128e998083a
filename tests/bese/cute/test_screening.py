"""Which files a build keeps."""

import gzip
import json
import os

import pytest

from bese import BeseError
from bese.cute import Config
from bese.cute.credentials import find_secret
from bese.cute.sources import Sources
from tests.bese.cute.samples import KEYS, NOISE, write_files

MIT = "Permission is hereby granted, free of charge,\n# to any person obtaining a copy"
GPL = "GNU GENERAL PUBLIC LICENSE Version 3. See also the GNU Lesser General Public License"


def screened(folder, *inputs, **settings):
    sources = Sources(list(map(str, inputs or [folder])), Config(**settings), folder / "out")
    return [(source.name, source.data) for source in sources], sources.skipped


@pytest.mark.parametrize(("kind", "key"), KEYS, ids=range(len(KEYS)))
@pytest.mark.parametrize("form", ["{}", 'key = "{}"\n', "TOKEN_{} ", "text\\n{}\\n"])
def test_each_kind_of_key_is_found(kind, key, form):
    assert find_secret(form.format(key).encode()) == kind


@pytest.mark.parametrize(
    "text",
    [
        "task-" + NOISE,
        "sk-learn and sk-ant-",
        "keyJournalEntries.length.toString()",
        "-----BEGIN PUBLIC KEY-----",
        "aws_secret_access_key = os.environ['AWS_SECRET_ACCESS_KEY']",
        "eyJ" * 300_000,
    ],
    ids=range(6),
)
def test_code_that_only_speaks_of_keys_is_kept(text):
    assert find_secret(text.encode()) is None


def test_each_file_that_is_left_out_is_counted_with_its_reason(tmp_path):
    files = {
        "a.py": "\ufeffx = 1\r\n",
        "b/copy.py": "\ufeffx = 1\r\n",
        "b/package.json": '{"name": "b"}',
        "b/wide.cs": "int é;".encode("utf-16"),
        "b/zipped.py.gz": gzip.compress(b"y = 2"),
        "b/cut.py.gz": gzip.compress(b"y = 2" * 9)[:-9],
        "image.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        "latin.py": b"caf\xe9",
        "empty.py": "",
        "large.py": ("x" * 999).encode("utf-16"),
        "key.py": KEYS[0][1].encode("utf-16"),
        f"{KEYS[0][1]}.py": "z = 3",
        ".git/config": "[core]",
        "out/cute.json": "{}",
    }
    write_files(tmp_path, files)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    (tmp_path / "itself").symlink_to("itself")
    os.mkfifo(tmp_path / "pipe")
    kept, skipped = screened(tmp_path, max_file_bytes=100)
    assert kept == [
        ("a.py", b"\xef\xbb\xbfx = 1\r\n"),
        ("b/package.json", b'{"name": "b"}'),
        ("b/wide.cs", "int é;".encode()),
        ("b/zipped.py.gz", b"y = 2"),
    ]
    once = "duplicate", "binary", "not UTF-8", "empty", "too large", "hidden", "unreadable"
    links = "link loop or repeated folder", "broken link or link loop", "not a file"
    assert skipped == dict.fromkeys([*once, *links], 1) | {"secret: AWS": 2}


def test_data_sets_give_one_text_a_record(tmp_path):
    lines = "".join(
        json.dumps({"content": text}) + "\n" for text in ["a", dict(KEYS)["GitHub"], "b"]
    )
    write_files(tmp_path, {"dump.jsonl": lines, "table.csv": "content\nc\n"})
    kept, skipped = screened(tmp_path, *tmp_path.iterdir(), field="content")
    assert (sorted(data for _, data in kept), skipped) == (
        [b"a", b"b", b"c"],
        {"secret: GitHub": 1},
    )
    with pytest.raises(BeseError, match=r"dump\.jsonl, line 1: no field 'text'"):
        screened(tmp_path, tmp_path / "dump.jsonl")


def test_a_data_set_that_breaks_off_is_an_error_and_a_fixture_is_skipped(tmp_path):
    write_files(tmp_path, {"a.py": "a", "fixture.jsonl": '{"id": 1}\n'})
    assert screened(tmp_path) == ([("a.py", b"a")], {"unreadable": 1})
    write_files(tmp_path, {"dump.jsonl": '{"text": "b"}\n{"id": 1}\n{"text": "c"}\n'})
    with pytest.raises(BeseError, match=r"dump\.jsonl, line 2"):
        screened(tmp_path)


@pytest.mark.parametrize("pattern", ["", "/*", "/**", "/**/*.*"])
def test_a_glob_gives_what_its_folder_gives(tmp_path, pattern):
    files = {"MIT-LICENSE.txt": MIT, "package.json": '{"name": "b"}', "src/license.tsx": "a"}
    write_files(tmp_path, files)
    kept, _ = screened(tmp_path, f"{tmp_path}{pattern}", licences=["MIT"])
    assert dict(kept) == {name: text.encode() for name, text in files.items()}


@pytest.mark.parametrize(
    "header",
    [
        "Business Source License 1.1. Change License: Apache License, Version 2.0",
        f"{MIT} ... the Commons Clause",
        "Licensed under the GPL: see COPYING",
        "License: GPLv3",
        "GNU LGPL version 2",
    ],
)
def test_other_terms_are_not_taken_for_the_permissive_ones_around_them(tmp_path, header):
    write_files(tmp_path, {"LICENSE": MIT, "a.py": f"# {header}"})
    assert screened(tmp_path, licences=["permissive"])[1] == {"licence not allowed": 1}


def test_the_header_decides_a_licence_and_else_the_nearest_licence_file(tmp_path):
    files = {
        "free/LICENSE.txt": MIT,
        "free/src/license.py": "a = 1",
        "free/src/tagged.c": "/* SPDX-License-Identifier: GPL-2.0-only */",
        "free/third/COPYING": GPL,
        "free/third/b.py": "b = 1",
        "free/third/notice.py": f"# {MIT}\nc = 1",
        "odd/LICENCE": "All rights reserved.",
        "odd/d.py": "d = 1",
        "e.py": "e = 1",
    }
    write_files(tmp_path, files)
    kept, skipped = screened(tmp_path, licences=["permissive"])
    assert [name for name, _ in kept] == [
        "free/LICENSE.txt",
        "free/src/license.py",
        "free/third/notice.py",
    ]
    assert skipped == {
        "licence not allowed": 3,
        "licence not recognised": 2,
        "licence not found": 1,
    }
    assert len(screened(tmp_path, licences=["gpl"])[0]) == 3
    assert len(screened(tmp_path)[0]) == len(files)


@pytest.mark.parametrize(
    ("expression", "allowed"),
    [
        ("mit", True),
        ("GPL-3.0 OR MIT", True),
        ("GPL-3.0 AND MIT", False),
        ("MIT OR GPL-3.0 AND MPL-2.0", True),
        ("(MIT OR GPL-3.0) AND MPL-2.0", False),
        ("(GPL-3.0 OR MIT) AND Apache-2.0 WITH LLVM-exception -->", True),
    ],
)
def test_spdx_expressions(tmp_path, expression, allowed):
    write_files(tmp_path, {"a.rs": f"// SPDX-License-Identifier: {expression}\nfn main() {{}}"})
    assert len(screened(tmp_path, licences=["MIT", "Apache-2.0"])[0]) == allowed
