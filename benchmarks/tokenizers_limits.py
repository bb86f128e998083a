"""What bese's tokenizers do on their own: engines, gate, threads, growth, learning and start-up.

    python benchmarks/tokenizers_limits.py DATA [--only gate threads ...]

DATA is a folder with web/train.jsonl.gz, web/legal.jsonl.gz, multilingual/ru.txt and zh.txt, and
books/melville-moby_dick.txt.
"""

import argparse
import multiprocessing
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from huggingface_hub import hf_hub_download

import bese
from bese.bpe.merging import ASCII_LIMIT, LONGEST_PASSES, OTHER_LIMIT, gate_limits
from bese.bpe.words import WordEncoder
from bese.data.documents import read_documents
from bese.tokenizers.texts import batches

ROUNDS = 5


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def megabytes(texts: list[str]) -> float:
    return len("".join(texts).encode()) / 1e6


def web(data: Path, *names: str) -> list[str]:
    return list(read_documents([data / "web" / f"{name}.jsonl.gz" for name in names or ["train"]]))


def gpt2() -> bese.Tokenizer:
    return bese.load(hf_hub_download("openai-community/gpt2", "tokenizer.json"))


def first_pass(tokenizer: bese.Tokenizer, texts: list[Any], threads: int = 1) -> float:
    fresh = bese.loads(tokenizer.to_bytes())
    fresh.encode("")
    return seconds(lambda: fresh.encode_stream(texts, threads))


def engines(data: Path) -> None:
    texts = web(data)
    sizes = [("bese", 288), ("bese", 8192), ("bese", 65536), ("bytes", 8192), ("classic", 8192)]
    others = web(data, "legal")
    for kind, size in sizes:
        tokenizer = bese.learn(texts, kind, size)
        first = megabytes(texts) / seconds(partial(tokenizer.encode_stream, texts))
        later = megabytes(others) / seconds(partial(tokenizer.encode_stream, others))
        print(f"{kind} {size}: {first:.0f} MB/s with set-up, then {later:.0f} MB/s on new text")


def gate(data: Path) -> None:
    """The word engine from UTF-8 to ids, with an empty cache, under different limits."""
    tokenizer: Any = gpt2()
    corpora = {"English": web(data)}
    for name in "ru", "zh":
        corpora[name] = list(read_documents([data / "multilingual" / f"{name}.txt"]))
    tried = sorted({(ASCII_LIMIT, OTHER_LIMIT), (24, 8), (24, 24)})
    settings = {f"on {limits}": gate_limits(*limits) for limits in tried}
    settings["off, passes as far as they go"] = gate_limits(LONGEST_PASSES, LONGEST_PASSES)
    settings["off, queue only"] = gate_limits(0, 0)
    encoders = {
        name: WordEncoder(tokenizer.alphabet, tokenizer.merges, limits)
        for name, limits in settings.items()
    }
    for language, texts in corpora.items():
        parts = [[text.encode() for text in batch] for batch in batches(texts, 1 << 19)]  # type: ignore[union-attr]
        times: dict[str, list[float]] = {name: [] for name in settings}
        for _ in range(2 * ROUNDS + 1):
            for name, encoder in encoders.items():
                encoder.forget()
                times[name].append(sum(seconds(partial(encoder.encode, part)) for part in parts))
        for name, taken in times.items():
            print(f"{language}, {name}: {megabytes(texts) / median(taken):.1f} MB/s")


def threads(data: Path) -> None:
    texts = web(data, "train", "legal")
    for name, tokenizer in ("bese288", bese.load("bese288")), ("GPT-2", gpt2()):
        rounds = [[first_pass(tokenizer, texts, count) for count in (1, 2)] for _ in range(9)]
        one, two = (megabytes(texts) / median(column) for column in zip(*rounds, strict=True))
        ratio = median(alone / shared for alone, shared in rounds)
        print(f"{name}: {one:.0f} MB/s on one thread, {two:.0f} on two, {ratio:.2f} times")


def growth(data: Path) -> None:
    """Ten times the text should take ten times as long."""
    texts = web(data)
    solid = "".join("".join(texts).split()).encode()
    solid += solid[::-1]
    sources = {
        "a": b"a" * 10**7,
        "^": b"^" * 10**7,
        "spaces": b" " * 10**7,
        "no spaces": solid[: 10**7],
    }
    tokenizers = {"bese288": bese.load("bese288"), "GPT-2": gpt2()}
    large = bese.learn([*texts, "a" * 500, "^" * 500, " " * 500], "bese", 8192)
    large.encode_stream(texts)  # its automaton is built once, whatever the length
    for source, text in sources.items():
        works: dict[str, Callable[[list[bytes]], float]] = {
            name: partial(first_pass, tokenizer) for name, tokenizer in tokenizers.items()
        }
        works["bese 8192"] = lambda documents: seconds(partial(large.encode_stream, documents))
        works["learning"] = lambda documents: seconds(partial(bese.learn, documents))
        for name, work in works.items():
            short, long = (min(work([text[:size]]) for _ in range(2)) for size in (10**6, 10**7))
            print(f"{source}, {name}: 10 MB in {long:.3f} s, {long / short:.1f} times 1 MB")


def classic(data: Path) -> None:
    book = list(read_documents([data / "books" / "melville-moby_dick.txt"]))
    taken = median(seconds(lambda: bese.learn(book, "classic", 1260)) for _ in range(ROUNDS))
    print(f"1,000 classic merges on Moby Dick: {taken:.2f} s")


def _shuffled_text(data: Path, size: int) -> Iterator[str]:
    """New documents from the web text's words. Copies would be counted once, at no cost."""
    documents, shuffler = web(data, "train", "legal"), random.Random(0)
    while size > 0:
        words = shuffler.choice(documents).split(" ")
        shuffler.shuffle(words)
        document = " ".join(words)
        size -= len(document.encode())
        yield document


def _learn_200_megabytes(data: Path, kind: str, size: int) -> str:
    texts = list(_shuffled_text(data, 200_000_000))
    taken = seconds(lambda: bese.learn(texts, kind, size))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{kind} {size} on 200 MB: {taken:.0f} s, peak {peak / 1e9:.2f} GB with the text"


def _print_peaks(data: Path, *wishes: tuple[str, int]) -> None:
    for kind, size in wishes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(_learn_200_megabytes, data, kind, size).result(), flush=True)


def memory(data: Path) -> None:
    _print_peaks(data, ("bese", 288), ("bytes", 65536), ("bese", 65536))


def words_memory(data: Path) -> None:
    _print_peaks(data, ("bese-words", 8192))


def start(data: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "small.txt")).write_text("The cat sat on the mat.\n")
        gpt2().save(saved := Path(folder, "gpt2.json"))
        for name in "bese288", str(saved):
            command = [
                str(Path(sys.executable).with_name("bese")),
                "encode",
                "--tokenizer",
                name,
                str(text),
            ]
            taken = median(
                seconds(partial(subprocess.check_output, command)) for _ in range(ROUNDS)
            )
            print(f"bese encode with {Path(name).stem}: {taken:.2f} s")


def main() -> None:
    every = engines, gate, threads, growth, classic, memory, words_memory, start
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for name in options.only:
        print(f"\n{name}")
        parts[name](options.data)


if __name__ == "__main__":
    main()
