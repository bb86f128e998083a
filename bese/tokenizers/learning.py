"""Learning a tokenizer of any kind from documents."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral

import numpy as np

from bese.alphabets import bese, bytewise
from bese.alphabets.alphabet import Alphabet
from bese.errors import BeseError
from bese.tokenizers.bpe import BpeTokenizer
from bese.tokenizers.contract import MAX_VOCAB_SIZE, Tokenizer
from bese.tokenizers.texts import Text, batches, to_utf8

BYTE_BASE = bytewise.SPECIALS + 256
BASE_SIZES = {
    "bese": bese.SIZE,
    "bese-words": bese.ALL_CAPITALS + 1,
    "bese-lossy": bese.SIZE,
    "bytes": BYTE_BASE,
    "classic": BYTE_BASE,
    "sentencepiece": BYTE_BASE,
}
BATCH_SIZE = 1 << 24
NO_TEXT = "there is no text to learn from. Give at least one document with text."

OnMerge = Callable[[int, int, int], None]  # left, right, count


def learn(
    documents: Iterable[Text],
    kind: str = "bese",
    vocab_size: int = 288,
    on_merge: OnMerge | None = None,
) -> Tokenizer:
    """Learn a tokenizer. The same documents, in any order, give the same merges.

    `kind` is bese, bese-words, bese-lossy, bytes, classic or sentencepiece. The vocabulary comes
    out smaller than `vocab_size` if the text runs out of pairs to merge.
    """
    if kind not in BASE_SIZES:
        raise BeseError(f"kind {kind!r} is unknown. Choose one of {', '.join(BASE_SIZES)}.")
    if not isinstance(vocab_size, Integral) or not BASE_SIZES[kind] <= vocab_size <= MAX_VOCAB_SIZE:
        raise BeseError(
            f"vocab_size {vocab_size!r} is impossible for the kind {kind}. "
            f"Give a whole number from {BASE_SIZES[kind]} to {MAX_VOCAB_SIZE}."
        )
    parts = _nonempty_batches(documents)
    if kind == "sentencepiece":
        from bese.tokenizers.sentencepiece import learn_sentencepiece

        return learn_sentencepiece((text for part in parts for text in part), int(vocab_size))

    from bese.bpe.corpus import spell_words
    from bese.bpe.learner import learn_merges

    alphabet, words = _count_words(parts, kind)
    if not words:  # classic drops white space
        raise BeseError(NO_TEXT)
    corpus = spell_words(words.items(), alphabet)
    del words
    merges = []
    for left, right, count in learn_merges(corpus, alphabet.size, int(vocab_size)):
        merges.append((left, right))
        if on_merge:
            on_merge(left, right, count)
    return BpeTokenizer(alphabet, merges)


def _nonempty_batches(documents: Iterable[Text]) -> Iterator[list[bytes]]:
    empty = True
    for batch in batches(documents, BATCH_SIZE):
        encoded = [to_utf8(text) for text in batch]
        empty = empty and not any(encoded)
        yield encoded
    if empty:
        raise BeseError(NO_TEXT)


def _count_words(parts: Iterable[list[bytes]], kind: str) -> tuple[Alphabet, Counter[bytes]]:
    """The kind's alphabet, and the stretches of text that merges stay inside."""
    from bese.bpe.corpus import count_bytes
    from bese.bpe.counting import count_between_cuts
    from bese.bpe.splitting import find_cuts

    # Where merges stop does not depend on the code for other bytes, so any code serves until then.
    byte_counts = np.zeros(256, np.int64)
    alphabet = _alphabet(kind, byte_counts)
    cuts = find_cuts(alphabet, np.empty((0, 2), np.uint16))
    words: Counter[bytes] = Counter()
    for part in parts:
        if alphabet.split == "none":
            words.update(part)
        else:
            texts = list(map(alphabet.normalize, part)) if alphabet.normalize else part
            count_between_cuts(texts, cuts, words)
        if "code_lengths" in alphabet.settings:
            byte_counts += count_bytes(np.frombuffer(b"".join(part), np.uint8))
    return _alphabet(kind, byte_counts), words


def _alphabet(kind: str, byte_counts: np.ndarray) -> Alphabet:
    match kind:
        case "bese":
            return bese.lossless_alphabet(bese.fit_code_lengths(byte_counts.tolist()))
        case "bese-words":
            return bese.words_alphabet(bese.fit_code_lengths(byte_counts.tolist()))
        case "bese-lossy":
            return bese.lossy_alphabet()
        case "bytes":
            return bytewise.byte_alphabet()
    return bytewise.classic_alphabet()
