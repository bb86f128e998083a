"""Reading tokenizer files. The content tells the format; the file's name does not matter."""

import json
from typing import Any

from bese.archive.container import MODEL_FILE, stored_tokenizer
from bese.errors import BeseError
from bese.formats.native import read_native, read_published
from bese.text_files import refuse_lfs_pointer
from bese.tokenizers.contract import Tokenizer
from bese.tokenizers.envelope import FORMAT, Unsupported

KNOWN = (
    "ours, a model file, the published BESE JSON, a SentencePiece .model or a GPT-2-style "
    "tokenizer.json"
)


def parse_tokenizer(blob: bytes, source: str) -> Tokenizer:
    """The tokenizer in `blob`. Errors speak of it as `source`."""
    refuse_lfs_pointer(blob, source)
    if blob.startswith(MODEL_FILE.magic):
        blob = stored_tokenizer(blob, source)
    try:
        tokenizer = _parse(blob)
    except Unsupported as error:
        raise BeseError(f"cannot use {source}: {error}") from None
    except BeseError as error:
        cause = str(error)
    except KeyError as error:
        cause = f"it lacks {error.args[0]!r:.60}"
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError, RecursionError):
        cause = "a field holds the wrong kind of value"
    else:
        if tokenizer is None:
            raise BeseError(f"{source} is not a tokenizer file. Give one of these: {KNOWN}.")
        return tokenizer
    raise BeseError(f"{source} is damaged: {cause}. Get a fresh copy, or learn it again.")


def _parse(blob: bytes) -> Tokenizer | None:
    try:
        content = json.loads(blob)
    except json.JSONDecodeError as error:
        cut_short = error.doc.lstrip().startswith("{") and error.msg != "Extra data"
        if cut_short and not _opens_like_sentencepiece(blob):
            raise BeseError(
                f"its JSON breaks off at line {error.lineno}, column {error.colno}"
            ) from None
    except UnicodeDecodeError:
        if blob.startswith(b"{"):
            raise BeseError("its JSON is not valid UTF-8") from None
    else:
        return _parse_json(content) if isinstance(content, dict) else None
    if _opens_like_sentencepiece(blob):
        from bese.tokenizers.sentencepiece import SentencePieceTokenizer

        return SentencePieceTokenizer(blob)
    return None


def _opens_like_sentencepiece(blob: bytes) -> bool:
    """A model starts with a piece, which starts with its text: field 1 in field 1 of a protobuf."""
    return blob[0:1] == blob[2:3] == b"\n"


def _parse_json(content: dict[str, Any]) -> Tokenizer | None:
    if content.get("format") == FORMAT:
        return read_native(content)
    if content.get("tokenizer_type") == "bese_bpe":
        return read_published(content)
    if isinstance(content.get("model"), dict):
        from bese.formats.huggingface import read_cute_export, read_tokenizer_json

        return read_cute_export(content) or read_tokenizer_json(content)
    return None
