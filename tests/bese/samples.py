"""Text for the tests, none of it from outside."""

import random

from hypothesis import strategies as st

HARD_CASES = [
    "abc▁d  d\r\n\t".encode(),
    b"\0",
    "\ue001".encode(),
    "İß".encode(),
    b"iPhone",
    b"<s>",
    b"<|endoftext|>",
    b"",
    b"\xff\xfe caf\xe9 \xed\xa0\x80 \xc0\xaf \xf4\x90\x80\x80 \xe2\x82",
    bytes(range(256)),
]

FRAGMENTS = [
    *(character.encode() for character in "abtservlmdS7.'éя日🙂²▁Ġ"),
    *(b"'s", b"'ll", b"'re"),
    *(space.encode() for space in " " * 4 + "\n\t\x0b\x1c\x85\xa0\u2003\u3000"),
    *(b"\0", b"\xff", b"\xc2", b"\xe2\x80", b"\x80", b"\xe0\x81\x81", b"\xf0\x80\x81\x81"),
    b"\xed\xa0\x80",
]
mixed_bytes = st.lists(st.sampled_from(FRAGMENTS), max_size=40).map(b"".join)
CASED_FRAGMENTS = [
    *(character.encode() for character in "AAEUZaeuz@[`{   ..'\u2019\u2026\u2003\t\n1²É\ue001"),
    *(b"The", b" The", b" the", b"\xe2\x80", b"\xff"),
]
cased_bytes = st.lists(st.sampled_from(CASED_FRAGMENTS), max_size=30).map(b"".join)
any_bytes = st.one_of(st.binary(max_size=80), st.text(max_size=40).map(str.encode), mixed_bytes)


def prose(documents, seed=0):
    """Made-up words, a few of them common, with capitals, numbers and other scripts."""
    chance = random.Random(seed)
    letters = "eeettaaooiinnsshrdlcumwfgypbvkjxqz"
    words = ["".join(chance.choices(letters, k=chance.randint(1, 9))) for _ in range(3000)]
    words[5:5] = [
        "The",
        "it's",
        "1987",
        "end.\n",
        "“so”,",
        "naïve",
        "слово",
        "日本語",
        "well-known",
    ]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    return [
        " ".join(chance.choices(words, weights, k=chance.randint(1, 200))) for _ in range(documents)
    ]
