import random

import pytest

import bese
from bese.data.plain.encoder import PlainEncoder
from bese.tokenizers.renumbered import RenumberedTokenizer
from model.submit.shards_script import character_classes

PIECES = [
    *("the", " the", " The", "THE", "McDONALD'S", "I'M", "iOS", "HTTPServer", "don’t", "'ll", "A"),
    *(
        " ",
        "  ",
        "\n",
        "\t",
        "\xa0",
        "\x1c",
        "\u2028",
        ".",
        ". ",
        "—",
        "aaaa",
        "0",
        "42",
        "½",
        "é",
        "É",
    ),
    *(
        "中文",
        "\U0001f600",
        "\U00010400",
        "\ue001",
        "__init__",
        "ValueError",
        "->",
        "==",
        "_",
        "\0",
    ),
]


def texts(count):
    chance = random.Random(0)
    return ["".join(chance.choices(PIECES, k=chance.randrange(25))) for _ in range(count)]


def tokenizer_of(name):
    if name in ("bytes", "classic"):
        return bese.learn(texts(50), name, 400)
    if name.startswith("gpt2"):
        merges = (bese.learn(texts(50), "bytes", 300).merges - 3).tolist()
        return RenumberedTokenizer(merges, [*range(297)][::-1], {}, 297, name == "gpt2")
    return bese.load(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "bese288",
        "bese288-lossy",
        "bese-words8192",
        "cute",
        "bytes",
        "classic",
        "gpt2",
        "gpt2-whole",
    ],
)
def test_it_gives_the_ids_of_the_compiled_loops(name):
    tokenizer = tokenizer_of(name)
    plain = PlainEncoder(tokenizer.to_bytes(), character_classes())
    for text in texts(400):
        assert plain.encode(text.encode()) == tokenizer.encode(text).tolist(), text
