"""What programs written against an earlier release rely on."""

import pickle
import re
from importlib import import_module
from pathlib import Path

import bese

DOCS = Path(__file__).parents[2] / "docs"


def public_names():
    section = (DOCS / "tokenizers.md").read_text(encoding="utf-8").split("## Public names")[1]
    rows = re.findall(r"^\| `(bese.*?)` \| (.*?) \|", section.split("\n## ")[0], re.MULTILINE)
    return {(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)}


def test_every_listed_name_imports():
    assert len(public_names()) >= 14
    for module, name in public_names():
        assert callable(getattr(import_module(module), name))


def test_the_list_has_all_that_the_packages_export_and_the_data_page_imports():
    page = (DOCS / "data.md").read_text(encoding="utf-8")
    shown = set(re.findall(r"^from (bese\S*) import (\w+)", page, re.MULTILINE))
    exported = {(m, name) for m in ("bese", "bese.cute") for name in import_module(m).__all__}
    assert shown and shown | exported <= public_names()


def test_a_pickle_is_a_call_of_api_loads():
    tokenizer = bese.load("bese288")
    blob = tokenizer.to_bytes()
    stored = b"\x80\x03cbese.api\nloads\nB" + len(blob).to_bytes(4, "little") + blob + b"\x85R."
    assert pickle.loads(stored).to_bytes() == blob
    assert b"cbese.api\nloads\n" in pickle.dumps(tokenizer, 3)
