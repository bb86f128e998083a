"""Spotting credentials: keys by the forms that their issuers give them, and passwords by place."""

import re
from collections.abc import Iterator

from bese.alphabets.code_words import looks_random

# It has no prefix, so it is known by its length and by the name that stands shortly before it.
_AWS_SECRET = (
    rb"(?is:[ _-]?(?:access[ _-]?)?key.{1,80}?)"
    rb"(?<![A-Za-z0-9/+])[A-Za-z0-9/+]{40}(?![A-Za-z0-9/+])"
)
# Each pattern opens with a literal, which `re` finds many times faster than anything else. So what
# must stand before the literal is tested after it. A letter there means a longer word, such as
# `task-`, unless it closes an escape such as `\n` or `%3D`.
_PATTERNS = {
    "AWS": [
        rb"AKIA[A-Z0-9]{16}",
        rb"ASIA[A-Z0-9]{16}(?![A-Za-z0-9])",
        rb"ecret" + _AWS_SECRET,
        rb"ECRET" + _AWS_SECRET,
    ],
    "Anthropic": [rb"sk-ant-[\w-]{20}"],
    "OpenAI": [
        rb"sk-(?:proj|svcacct|admin|None)-[\w-]{20}",
        rb"sk-(?:(?<![A-Za-z]sk-)|(?<=\\[nrt]sk-)|(?<=%..sk-))[A-Za-z0-9]{20}",
        rb"T3BlbkFJ[\w-]{20}",
    ],
    "GitHub": [rb"gh[opsur]_[A-Za-z0-9]{30}", rb"github_pat_\w{22}"],
    "Slack": [
        rb"xox[a-eoprs]-[A-Za-z0-9%-]{10}",
        rb"xapp-\d-[A-Za-z0-9-]{10}",
        rb"hooks\.slack\.com/(?:services|triggers|workflows)/[A-Z]\w+/[\w/]{28}",
    ],
    "Google": [rb"AIza[\w-]{30}", rb"GOCSPX-[\w-]{20}", rb"ya29\.[\w.-]{30}", rb"1//0[\w-]{40}"],
    "JWT": [
        rb"eyJ(?:hbGciOi|0eXAiOi|raWQiOi)[\w-]{8}",  # the usual headers, whatever follows them
        rb"\.eyJ(?<=[\w-]{8}\.eyJ)[\w-]{4,}+\.",
        rb"eyJ(?:(?<![\w-]eyJ)|(?<=\\[nrt]eyJ))[\w-]{8,}+\.[\w-]{3,}+\.",
    ],
    "PEM private key": [rb"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY"],
}
_COMPILED = [(kind, re.compile(form)) for kind, forms in _PATTERNS.items() for form in forms]


def find_secret(data: bytes) -> str | None:
    """The kind of a secret in `data`, never the secret itself."""
    return next((kind for kind, pattern in _COMPILED if pattern.search(data)), None)


# Passwords have no form of their own, so they are known by where they stand. These patterns are for
# text in small letters, and their one group is the value.
_NAMES = rb"password passwd passphrase pass pwd secret credential credentials".split()
_NAMES += [b"%s[_-]?key" % kind for kind in b"api secret access private account".split()]
_NAMES += [b"%s[_-]?token" % kind for kind in b"api auth access refresh".split()]
_GIVEN = rb"""["'\]]{0,2}(?: ?: ?&?\w+)?[ \t]*(?:[:=]=?|=>)[ \t]*"""  # perhaps with a type
_QUOTED = rb"""\s{0,80}[br]?["'`]([^"'`\n]{4,200})["'`]"""
_BARE = rb"""([^\s"'`,;<>()\[\]{}]{4,200})"""
_SURE = [
    rb"""://[^\s/:@"']{0,200}:(?!\d+/)([^\s"']{1,200})@""",
    rb"""://([^\s/:@"']{16,200})@""",
    *(name + _GIVEN + _QUOTED for name in _NAMES),
]
_LIKELY = [
    *(name + rb"(?:%s|>)" % _GIVEN + _BARE for name in _NAMES),
    *(name + rb"""["'],""" + _QUOTED for name in _NAMES),  # as a default: getenv("X", "...")
    *(name + _GIVEN + rb"""["'`]?([\w+/.-]{16,200})""" for name in (b"key", b"token")),
    *(name + _GIVEN + _QUOTED for name in (b"_token", b"_key")),
    *(name + rb" [\"']?" + _BARE for name in (b"bearer", b"basic", b"password")),
    rb""":([^\s"'@:/]{4,200})@""",  # after a user's name, with no scheme before it
    rb"""-u [^\s:]{1,80}:""" + _BARE,
    rb"""auth ?= ?\(["'][^"'\n]{1,80}["'],""" + _QUOTED,
]
_VALUES = [(re.compile(form), form in _SURE) for form in _SURE + _LIKELY]
_WORDS = bytes.maketrans(b"\"'`:=@,;()", b" " * 10)
_ALPHANUMERIC = bytes(ord("a" if bytes([byte]).isalnum() else " ") for byte in range(256))
_LONG_WORD = re.compile(b"a" * 16 + b"+")


def without_credentials(texts: list[bytes]) -> Iterator[bytes]:
    """What lies between the values that may be credentials, so that no token can spell one.

    Dropping too much costs only a little of the text to learn from. A token needs a text that
    stands twice, so a random word stays where it first stands.
    """
    found = [[*_labelled(text)] for text in texts]
    # A password may stand without its name too. Not every value can go everywhere: "test" is one.
    passwords = {value for values in found for *_, value in values if _is_odd(value)}
    seen: set[bytes] = set()
    for text, values in zip(texts, found, strict=True):
        spans = [(start, end) for start, end, _ in values]
        for value in passwords.intersection(text.translate(_WORDS).split() if passwords else ()):
            spans += [match.span() for match in re.finditer(re.escape(value), text)]
        for match in _LONG_WORD.finditer(text.translate(_ALPHANUMERIC)):
            if (word := text[slice(*match.span())]) in seen:
                spans.append(match.span())
            elif not word.isalpha() and looks_random(word.decode()):
                seen.add(word)
        done = 0
        for start, end in [*sorted(spans), (len(text), len(text))]:
            if start > done:
                yield text[done:start]
            done = max(done, end)


def _labelled(text: bytes) -> Iterator[tuple[int, int, bytes]]:
    """The start and end of each value, and the value itself if it is surely no code."""
    small = text.lower()
    for pattern, sure in _VALUES:
        for match in pattern.finditer(small):
            yield *match.span(1), text[slice(*match.span(1))] * sure


def _is_odd(value: bytes) -> bool:
    """Long, and with letters and digits."""
    return len(value) >= 8 and value.lower() != value.upper() and bool(re.search(rb"\d", value))
