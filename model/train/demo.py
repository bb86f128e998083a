"""The demo's text, which needs no download."""

import json
import random
import re
from pathlib import Path

DEMO_PARAGRAPHS, DEMO_VALIDATION_SHARE = 8, 0.1  # in a document; of the documents


def demo_documents() -> tuple[list[str], list[str]]:
    """Training and validation documents, from the documentation that ships with Python.

    Its topics repeat much text, so a paragraph is kept once.
    """
    from pydoc_data.topics import topics

    paragraphs: dict[str, str] = {}
    for _, text in sorted(topics.items()):
        for paragraph in re.split(r"\n\s*\n", text):
            paragraphs.setdefault("".join(paragraph.lower().split()), paragraph)
    kept = [paragraph for key, paragraph in paragraphs.items() if key]
    documents = [
        "\n\n".join(kept[start : start + DEMO_PARAGRAPHS])
        for start in range(0, len(kept), DEMO_PARAGRAPHS)
    ]
    random.Random(0).shuffle(documents)
    held_out = round(DEMO_VALIDATION_SHARE * len(documents))
    return documents[held_out:], documents[:held_out]


def demo_files(scratch: Path) -> list[Path]:
    """Writes the demo's training text and its validation text."""
    files = [scratch / f"python-docs-{split}.jsonl" for split in ("train", "val")]
    for path, documents in zip(files, demo_documents(), strict=True):
        path.write_bytes("".join(json.dumps({"text": text}) + "\n" for text in documents).encode())
    return files
