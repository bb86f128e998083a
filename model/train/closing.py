"""What a planned run says last: its score beside xz's, a sample, and the command to go on."""

import lzma
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator

from bese.console import printable
from bese.data.dataset import Dataset
from model.inference.load import load
from model.train.folder import RunFolder
from model.train.own_text import HEAD_BYTES, texts_of
from model.train.wish import USUAL_MINUTES, Wish

XZ_TOKENS, PROMPT_BYTES, SAMPLE_TOKENS = 2**21, 24, 100


def closing_lines(folder: RunFolder, data: Dataset, wish: Wish) -> Iterator[str]:
    result, text = folder.saved_result(), b"".join(texts_of(data, data.val, XZ_TOKENS))
    which = "the same text" if data.val_tokens <= XZ_TOKENS else "its start"
    yield (
        f"\nThe model takes {result.val_bpb:.3f} bits a byte{' (lossy)' * (not result.lossless)} "
        f"on the held-out text, and xz takes {8 * len(lzma.compress(text)) / len(text):.3f} on "
        f"{which}. Its file has {result.bytes_model:,} bytes. A sample:\n"
    )
    sample = load(folder.model).generate(text[:PROMPT_BYTES].decode(errors="ignore"), SAMPLE_TOKENS)
    for line in sample.strip().splitlines():
        yield "    " + printable(line, keep="\t")

    inputs = [*wish.text, *(f"--val={x}" for x in wish.val), *(f"--field={x}" for x in wish.field)]
    # With no inputs, it takes the run's shards. Those may hold only the start of a long text.
    if wish.piped or sum(shard.count for shard in data.train) < HEAD_BYTES / 8:
        inputs = []
    minutes = f"--minutes={2 * folder.saved_config().train.max_seconds / 60 or USUAL_MINUTES:g}"
    size, more = [f"--size={wish.size}"] * bool(wish.size), f"{os.path.normpath(folder.path)}-more"
    further = [*inputs, minutes, *size, f"--init-from={folder.path}", f"--out={more}"]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    for purpose, words in ("use it", ["sample", str(folder.path)]), ("go on", ["train", *further]):
        yield "\n" + printable(f"To {purpose}: {join(['bese-lm', *words])}")
