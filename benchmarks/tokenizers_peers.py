"""bese against other BPE libraries: in turn, on one thread, with the same text.

    python benchmarks/tokenizers_peers.py TEXT --peers PYTHON --trainer PYTHON

docs/tokenizer-speed.md says how to make the two environments that hold the peers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import median
from typing import Any

from huggingface_hub import hf_hub_download

import bese
from bese.alphabets.alphabet import Alphabet
from bese.alphabets.bese import SIZE, lossy_alphabet
from bese.alphabets.bytewise import SPECIALS, byte_characters
from bese.data.documents import read_documents
from bese.tokenizers.bpe import BpeTokenizer

CONTESTANT = Path(__file__).with_name("tokenizers_contestant.py")
SYMBOLS = [chr(ord("0") + symbol) for symbol in range(SIZE)]
SLOW_SAMPLE = 1_000_000  # characters; tokenizers would need minutes to learn from more, unsplit
RACES = ("encode-unsplit", "encode-gpt2", "encode-words", "learn-unsplit", "learn-split")


@dataclass(frozen=True)
class Race:
    title: str
    text_bytes: int
    entries: list[tuple[str, dict[str, Any]]]  # a Python and a job for it; ours is the first
    same_merges: bool = True


def spelt(texts: list[str], alphabet: Alphabet) -> list[str]:
    """One character a symbol. Peers know no BESE, so they get this step for nothing."""
    table = ["".join(SYMBOLS[symbol] for symbol in code) for code in alphabet.spellings]
    return [text.encode().decode("latin-1").translate(table) for text in texts]


def as_tokenizer_json(tokenizer: bese.Tokenizer, symbols: list[str]) -> dict[str, Any]:
    assert isinstance(tokenizer, BpeTokenizer)
    names, merges = list(symbols), []
    for left, right in tokenizer.merges.tolist():
        merges.append([names[left], names[right]])
        names.append(names[left] + names[right])
    vocab = {name: token for token, name in enumerate(names)}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return {"version": "1.0", "added_tokens": [], "model": model}


def byte_level_json(texts: list[str], vocab_size: int) -> dict[str, Any]:
    """A byte-level BPE in GPT-2's style, learned from the texts."""
    symbols = [*(f"<{special}>" for special in range(SPECIALS)), *byte_characters()]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    content = as_tokenizer_json(bese.learn(texts, "bytes", vocab_size), symbols)
    return content | {"pre_tokenizer": step, "decoder": step}


def races(texts: list[str], options: argparse.Namespace, folder: Path) -> Iterator[Race]:
    def stored(name: str, content: object) -> str:
        (folder / name).write_text(json.dumps(content))
        return str(folder / name)

    size, us = len("".join(texts).encode()), sys.executable
    plain = stored("texts.json", texts)
    if "encode-unsplit" in options.only:
        ours = bese.load("bese288")
        assert isinstance(ours, BpeTokenizer)
        our_job = {"work": "encode", "library": "bese", "tokenizer": "bese288", "texts": plain}
        peer_job = our_job | {
            "library": "tokenizers",
            "tokenizer": stored("tokenizer.json", as_tokenizer_json(ours, SYMBOLS)),
            "texts": stored("symbols.json", spelt(texts, ours.alphabet)),
        }
        yield Race("encode, 248 merges, unsplit", size, [(us, our_job), (options.peers, peer_job)])
    if "encode-gpt2" in options.only:
        gpt2 = hf_hub_download("openai-community/gpt2", "tokenizer.json")
        job: dict[str, Any] = {
            "work": "encode",
            "library": "bese",
            "tokenizer": gpt2,
            "texts": plain,
        }
        peers = [(options.peers, job | {"library": name}) for name in ("tokenizers", "gigatoken")]
        yield Race("encode, GPT-2", size, [(us, job), *peers, (us, job | {"forget": True})])
    for tokens in (1024, 8192) if "encode-words" in options.only else ():
        name = f"bese-words{tokens}"
        job = {"work": "encode", "library": "bese", "tokenizer": name, "texts": plain}
        peer_file = stored("byte-level.json", byte_level_json(texts, tokens))
        peer = (options.peers, job | {"library": "tokenizers", "tokenizer": peer_file})
        title = f"encode, {name} against a byte-level BPE of its size"
        yield Race(title, size, [(us, job), peer], same_merges=False)
    if "learn-unsplit" in options.only:
        sample = texts[: 1 + sum(total < SLOW_SAMPLE for total in accumulate(map(len, texts)))]
        job = {"work": "learn", "merges": 248, "symbols": SYMBOLS, "kind": "bese-lossy"}
        symbols = stored("sample-symbols.json", spelt(sample, lossy_alphabet()))
        entries = [
            (us, job | {"library": "bese", "texts": stored("sample.json", sample)}),
            (options.trainer, job | {"library": "tokenizers", "texts": symbols}),
        ]
        yield Race("learn 248 merges, unsplit", len("".join(sample).encode()), entries)
    if "learn-split" in options.only:
        base = ["", "", "", "", *map(chr, range(256))]
        job = {
            "work": "learn",
            "merges": 8192 - len(base),
            "symbols": base,
            "kind": "bytes",
            "texts": plain,
        }
        entries = [(us, job | {"library": "bese"}), (options.peers, job | {"library": "rustbpe"})]
        yield Race("learn 8,192 tokens, split", size, entries)


def run_once(python: str, job: dict[str, Any]) -> dict[str, Any]:
    one_thread = os.environ | {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    output = subprocess.check_output(
        [python, CONTESTANT], input=json.dumps(job).encode(), env=one_thread
    )
    return json.loads(output)


def report(race: Race, rounds: int) -> bool:
    """Print medians over the rounds. Return whether the same merges gave the same ids."""
    results = [[run_once(*entry) for entry in race.entries] for _ in range(rounds)]
    ours, agree = results[0][0]["outcome"], True
    print(f"\n{race.title} ({race.text_bytes:,} bytes, {rounds} rounds)")
    for column, (_, job) in enumerate(race.entries):
        runs = [row[column] for row in results]
        speeds = [race.text_bytes / 1e6 / run["seconds"] for run in runs]
        ratio = median(row[column]["seconds"] / row[0]["seconds"] for row in results)
        if job["work"] == "encode":
            same = all(run["outcome"] == ours for run in runs)
            agree &= same or not race.same_merges
            setup = median(run["setup"] for run in runs)
            note = f"set-up {setup:.2f} s"
            note += f", {'same' if same else 'OTHER'} ids" if race.same_merges else ""
        else:
            note = f"{len(set(ours) & set(runs[0]['outcome']))} of {len(ours)} tokens as ours"
        name = runs[0]["name"] + (", no token table" if job.get("forget") else "")
        print(
            f"  {name:<28}{median(speeds):7.2f} MB/s ({min(speeds):.2f} to {max(speeds):.2f})"
            f"  bese is {ratio:.2f} times as fast; {note}",
            flush=True,
        )
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="+")
    parser.add_argument(
        "--peers", required=True, help="a Python with tokenizers 1, gigatoken and rustbpe"
    )
    parser.add_argument("--trainer", default=sys.executable, help="a Python with tokenizers 0.23")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=RACES, default=RACES)
    options = parser.parse_args()
    texts = list(read_documents(options.text))
    with tempfile.TemporaryDirectory() as folder:
        agreed = [report(race, options.rounds) for race in races(texts, options, Path(folder))]
    if not all(agreed):
        sys.exit("The ids differ.")


if __name__ == "__main__":
    main()
