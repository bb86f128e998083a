"""tokenizer.json files: CUTE's export, or byte-level BPE with nothing that would change its ids."""

from collections.abc import Iterator
from typing import Any

from bese.alphabets.bytewise import byte_characters
from bese.errors import BeseError
from bese.tokenizers.contract import MAX_VOCAB_SIZE
from bese.tokenizers.cute import SPECIALS, CuteTokenizer
from bese.tokenizers.cute_export import CLOSE, tokenizer_json
from bese.tokenizers.envelope import Unsupported
from bese.tokenizers.renumbered import RenumberedTokenizer
from bese.tokenizers.vocabulary import END_OF_TEXT, renumber

FIX = "Use a plain byte-level BPE file, such as GPT-2's, or learn one with `bese learn`."
PARTS = {"added_tokens", "decoder", "model", "post_processor", "pre_tokenizer", "version"}
# Every byte has a token, so the settings for unknown text never apply.
MODEL_PARTS = {"type", "vocab", "merges", "unk_token", "fuse_unk", "byte_fallback"}


def read_cute_export(content: dict[str, Any]) -> CuteTokenizer | None:
    """The tokenizer that `content` was exported from. None if it encodes in any other way."""
    vocab, specials = content["model"].get("vocab"), content.get("added_tokens") or []
    if not isinstance(vocab, dict) or [vocab.get(name) for name in SPECIALS] != [0, 1, 2]:
        return None
    merges = content["model"]["merges"]
    first_anchor = len(specials) + 256
    joining = [index for index, (_, right) in enumerate(merges) if right == CLOSE]
    anchors = [merges[index][0][1:] for index in joining]
    pairs = [(vocab[left], vocab[right]) for left, right in merges[max(joining, default=-1) + 1 :]]
    if vocab.get(byte_characters()[-1]) != first_anchor - 1:
        return None
    joined = any((left + right).count(CLOSE) > 1 for left, right in merges)
    tokenizer = CuteTokenizer([token["content"] for token in specials], anchors, pairs, joined)
    ours = tokenizer_json(tokenizer)
    # When transformers saves it again, it adds settings that are off, an empty template, and the
    # padding and truncation of its last call.
    model = {key: value for key, value in content["model"].items() if value or key == "merges"}
    parts = "normalizer", "pre_tokenizer"
    same = model == ours["model"] and all(content.get(part) == ours[part] for part in parts)
    return tokenizer if same and _adds_no_tokens(content.get("post_processor")) else None


def read_tokenizer_json(content: dict[str, Any]) -> RenumberedTokenizer:
    if features := list(_foreign_features(content)):
        raise _refuse(", ".join(features))
    vocab: dict[str, int] = content["model"]["vocab"]
    specials = {token["content"]: token["id"] for token in content.get("added_tokens") or []}
    vocab_size = 1 + max([*vocab.values(), *specials.values()], default=0)
    if vocab_size > MAX_VOCAB_SIZE:
        raise _refuse(f"{vocab_size:,} tokens (the limit is {MAX_VOCAB_SIZE:,})")
    characters = byte_characters()
    if missing := [byte for byte, name in enumerate(characters) if name not in vocab]:
        raise _refuse(f"a vocabulary without the byte {missing[0]:#04x}")

    made = set(characters)
    for merge in content["model"]["merges"]:
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        if left not in vocab or right not in vocab or left + right not in vocab:
            raise BeseError(f"the merge {merge!r:.60} has a token that is not in its vocabulary")
        if left not in made or right not in made:
            raise _refuse(f"a merge before its parts are made ({merge!r:.60})")
        if left + right in made:
            raise _refuse(f"two merges that make one token ({left + right!r:.60})")
        made.add(left + right)
    if clash := [name for name in specials if name in made]:
        raise _refuse(f"a special token that merges also make ({clash[0]!r:.60})")
    if not specials and not vocab.keys() & set(END_OF_TEXT) - made:
        raise Unsupported(
            "it has no special token to open documents with. Add <|endoftext|> to it."
        )
    return RenumberedTokenizer(*renumber(content))


def _refuse(features: str) -> Unsupported:
    return Unsupported(f"bese does not implement {features}. {FIX}")


def _foreign_features(content: dict[str, Any]) -> Iterator[str]:
    """Whatever is switched on and is not known to leave the ids alone."""
    model = content["model"]
    kind = model.get("type", "BPE" if "merges" in model else "without merges")
    if kind != "BPE":
        yield f"the model {kind!r:.40}"
        return
    yield from (
        _named(part, value) for part, value in content.items() if value and part not in PARTS
    )
    yield from (
        f"the model setting {key!r:.40}" for key in model if model[key] and key not in MODEL_PARTS
    )
    splitter = content.get("pre_tokenizer")
    if not splitter:
        yield "BPE without a ByteLevel pre_tokenizer"
    elif splitter["type"] != "ByteLevel":
        yield _named("pre_tokenizer", splitter)
    elif splitter.get("add_prefix_space", True):
        yield "the pre_tokenizer setting 'add_prefix_space'"
    for part in "post_processor", "decoder":
        value = content.get(part)
        if not _adds_no_tokens(value):
            yield _named(part, value)
    if plain := [token for token in content.get("added_tokens") or [] if not token["special"]]:
        yield f"added_tokens that are not special ({plain[0]['content']!r:.40})"


def _adds_no_tokens(processor: dict[str, Any] | None) -> bool:
    if not processor or processor["type"] == "ByteLevel":
        return True
    template = processor["type"] == "TemplateProcessing"
    return template and [list(piece) for piece in processor["single"]] == [["Sequence"]]


def _named(part: str, value: Any) -> str:
    name = repr(part)[1:-1][:40]
    if not isinstance(value, dict) or "type" not in value:
        return name
    members = [item for items in value.values() if isinstance(items, list) for item in items]
    inner = [
        repr(item["type"])[:40] for item in members if isinstance(item, dict) and "type" in item
    ]
    return f"the {name} {value['type']!r:.40}" + (f" of {' and '.join(inner)}" if inner else "")
