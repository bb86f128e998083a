"""An entry's size, from whichever keys state it, and a note on any that could not be read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from model.config import MAX_BYTES
from model.submit.leaderboard.fields import Fields, as_count, as_number, first

# In order of preference.
SIZE_KEYS = (
    "bytes_total",
    "total_artifact_bytes",
    "total_bytes",
    "artifact_bytes_max",
    "artifact_bytes",
    "artifact_size_bytes",
)

# Any other key is understood only if all of its words are among these.
MEASURES = {"bytes", "size", "sizes", "artifact", "mb", "mib"}
WHOLE = {"total", "artifact", "submission"}
COMPRESSED = {"compressed", "packed", "quantized", "int", "zlib", "zstd", "lzma", "brotli"}
BY_SEED = {"seed", "seeds", "s"}
AVERAGE = {"mean", "avg"}
UNDERSTOOD = MEASURES | WHOLE | COMPRESSED | BY_SEED | AVERAGE
UNDERSTOOD |= {"model", "final", "file", "max", "per", "by"}
OTHER_SUBJECTS = {"val", "validation", "eval", "tokens", "params", "vocab", "batch", "cap", "limit"}

MEGABYTES = re.compile(r"(\d+(?:\.\d+)?) ?mi?b", re.ASCII | re.IGNORECASE)
MEGABYTE = 1_000_000
DEEPEST = 5


@dataclass(frozen=True)
class Amount:
    """A number whose key speaks of a size. `key` has a dot for each level of nesting."""

    key: str
    words: frozenset[str]
    count: int
    in_bytes: bool  # a megabyte has two meanings, so it gives only the least that the size can be

    @property
    def understood(self) -> bool:
        names_a_file = self.words & (WHOLE | COMPRESSED) or "bytes" in self.words
        return bool(names_a_file) and self.words <= UNDERSTOOD

    @property
    def of_model(self) -> bool:
        return "model" in self.words and not self.words & WHOLE


@dataclass(frozen=True)
class Size:
    total: int | None
    largest: int | None  # each seed's included: this decides whether it is over the cap
    notes: tuple[str, ...]


def leaves(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, object]]:
    if len(path) > DEEPEST:
        return
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, (*path, key))
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            yield from leaves(inner, (*path, str(index)))
    else:
        yield ".".join(path), value


def amounts_in(fields: Fields) -> Iterator[Amount]:
    for key, value in leaves(fields):
        words = frozenset(re.findall(r"[a-z]+", key.replace("seed_results", "seed")))
        if not words & MEASURES or words & OTHER_SUBJECTS or words - MEASURES == {"code"}:
            continue
        with_unit = MEGABYTES.fullmatch(value.strip()) if isinstance(value, str) else None
        number = float(with_unit[1]) if with_unit else as_count(value) or as_number(value)
        if not (number and 0 < number < 2**53):
            continue
        if with_unit or words & {"mb", "mib"}:
            yield Amount(key, words, round(number * MEGABYTE), in_bytes=False)
        elif number >= MEGABYTE or ("bytes" in words and number >= 1000):  # or the unit is unclear
            yield Amount(key, words, int(number), in_bytes=True)


def largest_of(amounts: list[Amount]) -> Amount | None:
    return max(amounts, key=lambda amount: amount.count, default=None)


def stated_count(value: object) -> int | None:
    """One size, or the largest of a list or a table by seed."""
    if isinstance(value, dict) and all(re.fullmatch(r"(seed|s)?[ _-]?\d+", k) for k in value):
        value = list(value.values())
    counts = [as_count(each) or 0 for each in (value if isinstance(value, list) else [value])]
    return max(counts) if counts and all(counts) else None


def under_other_names(amounts: list[Amount], code: int | None) -> tuple[int | None, str | None]:
    """From understood amounts, for a file with none of the usual keys."""
    exact = [amount for amount in amounts if amount.in_bytes]
    if whole := largest_of([amount for amount in exact if not amount.of_model]):
        source = "a mean over seeds" if whole.words & AVERAGE else f"its {whole.key}"
        return whole.count, f"the size is {source}"
    model = largest_of([each for each in exact if each.words & COMPRESSED] or exact)
    if model and code:
        return model.count + code, f"the size is its {model.key} and its code"
    part = largest_of([model] if model else amounts)
    if part and part.count > MAX_BYTES:
        return part.count, f"the size is at least its {part.key}"
    return None, None


def find_size(fields: Fields, seeds: list[Fields], code: int | None) -> Size:
    amounts = list(amounts_in(fields))
    understood = [amount for amount in amounts if amount.understood]
    by_seed = [a.count for a in understood if a.words & BY_SEED and a.in_bytes and not a.of_model]
    usual = max((as_count(first(row, SIZE_KEYS)) or 0 for row in seeds), default=0)
    of_seeds = usual or max(by_seed, default=0)
    stated, note = first(fields, SIZE_KEYS), None
    total = of_seeds or None
    if stated is not None:
        total = stated_count(stated)
        note = None if total else "its size is not a whole number of bytes"
    elif not total:
        total, note = under_other_names(understood, code)
    largest = max(total or 0, of_seeds, as_count(fields.get("artifact_bytes_max")) or 0)
    notes = [note] if note else []
    unread = largest_of(amounts)
    if unread and largest <= MAX_BYTES < unread.count:
        notes.append(f"its {unread.key} is over the cap, and is not read as its size")
    elif unread and not total and not note:
        notes.append(f"its {unread.key} is not read as its size")
    return Size(total, largest or None, tuple(notes))
