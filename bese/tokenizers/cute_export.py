"""A CUTE tokenizer in Hugging Face's format, with the same ids and no code of ours.

That format can put only a fixed string in the place of a match, so replacing the anchors would take
one pass over the text for each. Instead, three passes put each anchor in brackets, and the first
merges join what is in brackets into the anchor's token. Their half-made steps need ids, which come
after ours, and which no text is left with. The brackets are none of the 256 characters that stand
for bytes, so no text can imitate them.
"""

import re
from itertools import groupby
from typing import Any

from bese.alphabets.bytewise import byte_characters
from bese.alphabets.code_words import JOINED, LOWER, UPPER
from bese.tokenizers.cute import SPECIALS, CuteTokenizer

OPEN, CLOSE = "⟦", "⟧"
_BYTE_LEVEL = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_MATCHING = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def tokenizer_json(tokenizer: CuteTokenizer) -> dict[str, Any]:
    names = [*tokenizer.specials, *byte_characters()]
    names += [OPEN + word + CLOSE for word in tokenizer.anchors]
    learned = []
    for left, right in tokenizer.merges.tolist():
        learned.append([names[left], names[right]])
        names.append(names[left] + names[right])
    steps = sorted(
        {OPEN + word[:end] for word in tokenizer.anchors for end in range(1, 1 + len(word))}
    )
    joining = [[step[:-1], step[-1]] for step in steps]
    joining += [[OPEN + word, CLOSE] for word in tokenizer.anchors]
    names += [OPEN, CLOSE, *steps] if steps else []
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": token, "content": name, **_MATCHING, "special": True}
            for token, name in enumerate(tokenizer.specials)
        ],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [{"type": "ByteLevel"}, *_bracketing(tokenizer.anchors)],
        },
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {
            "type": "Sequence",
            "decoders": [_replace(f"[{OPEN}{CLOSE}]", ""), {"type": "ByteLevel", **_BYTE_LEVEL}],
        },
        "model": {
            "type": "BPE",
            "vocab": {name: token for token, name in enumerate(names)},
            "merges": joining + learned,
        },
    }


def tokenizer_config(tokenizer: CuteTokenizer) -> dict[str, Any]:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict(zip(("pad_token", "bos_token", "eos_token"), SPECIALS, strict=True)),
        "additional_special_tokens": tokenizer.specials[len(SPECIALS) :],
        "split_special_tokens": True,  # a special token's name in the text is text
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }


def _replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _bracketing(anchors: tuple[str, ...]) -> list[dict[str, Any]]:
    """Open wherever an anchor could start, close from left to right, and drop inner openings.

    After an empty match, some libraries step over a character. In this order, that is a bracket.
    """
    if not anchors:
        return []
    inside = [f"(?<={_one_of(before)}){_one_of(after)}" for before, after in JOINED]
    inside.append(f"(?<={_one_of(UPPER)}){_one_of(UPPER)}(?!{_one_of(LOWER)})")
    parts_meet, words = f"(?!{'|'.join(inside)})", sorted(anchors)
    return [
        _replace(f"{parts_meet}(?={_longest_of(words, '')}{parts_meet})", OPEN),
        _replace(rf"(?<={OPEN}){_longest_of(words, OPEN + '?')}{parts_meet}\K", CLOSE),
        _replace(rf"(?:{OPEN}|\G(?!\A))[^{OPEN}{CLOSE}]++\K{OPEN}", ""),
    ]


def _one_of(members: bytes) -> str:
    characters = byte_characters()
    return f"[{re.escape(''.join(characters[byte] for byte in members))}]"


def _longest_of(words: list[str], gap: str) -> str:
    """A pattern in the shape of a trie, from sorted words. It tries the longer ones first.

    `gap` is a pattern for what may stand before each character.
    """
    if len(words) == 1:
        return "".join(gap + re.escape(character) for character in words[0])
    branches = [
        re.escape(first) + _longest_of([word[1:] for word in group], gap)
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    onward = gap + (branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})")
    return onward if words[0] else f"(?:{onward})?"
