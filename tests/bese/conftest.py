import functools

import pytest

import bese
from bese import cute
from tests.bese.cute.samples import code_folder
from tests.bese.samples import prose
from tests.commands import bese_line


@pytest.fixture(scope="session")
def learned():
    """`learned(kind, vocab_size)`: a tokenizer of made-up prose."""
    return functools.cache(lambda kind, size=500: bese.learn(prose(200), kind, size))


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The output of a small build."""
    folder = tmp_path_factory.mktemp("cute")
    config = cute.Config(
        vocab_size=700, anchor_budget=20, baseline="none", special_tokens=["<|fim|>"]
    )
    cute.build(code_folder(folder / "code"), folder / "out", config)
    return folder / "out"


@pytest.fixture(scope="session", params=["shipped", "built"])
def tokenizer(request, built):
    return bese.load("cute" if request.param == "shipped" else built)


@pytest.fixture
def cl100k(shared, monkeypatch):
    import tiktoken

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(shared / "peers" / "tiktoken_cache"))
    return tiktoken.get_encoding("cl100k_base")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`run("cute build ...")` in a folder that holds code/."""
    monkeypatch.chdir(tmp_path)
    code_folder("code")
    return bese_line
