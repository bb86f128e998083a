"""Which licence a source file is under, as far as its header and its folders say."""

import re
from collections.abc import Iterable
from pathlib import Path

from bese.data.reading.inputs import detect_encoding

PERMISSIVE = (
    *("0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "CC0-1.0"),
    *("ISC", "MIT", "MIT-0", "PSF-2.0", "Unlicense", "Zlib"),
)
HEADER = 3000  # characters at the top of a source file
# LICENSE, MIT-LICENSE.txt, LICENSE-2.0 and COPYING.LESSER, but not license.tsx.
LICENCE_FILE = re.compile(
    r"(?i:(\w+[-_]|un)?(licen[cs]e|copying))([-_][\w-]+)?(\.[A-Z0-9][A-Z0-9-]*)*(?i:\.(txt|md|rst))?"
)
REFUSALS = ("licence not allowed", "licence not found", "licence not recognised")
NOT_ALLOWED, NOT_FOUND, NOT_RECOGNISED = REFUSALS
ALLOWED = ""

_TAG = re.compile(r"SPDX-License-Identifier:[ \t]*([\w.+() \t:-]*)")
# In lower case with single spaces for everything but letters and digits.
_PHRASES = {
    "AGPL": "gnu affero general public license",
    "LGPL": "gnu (lesser|library) general public license",
    "GPL": "gnu general public license",
    "MPL-2.0": "mozilla public license (version|v) 2 0",
    "EPL": "eclipse public license",
    "Apache-2.0": "apache license version 2 0",
    "MIT": "permission is hereby granted free of charge to any person obtaining a copy",
    "BSD-4-Clause": "redistribution and use in source .{,2000}all advertising materials",
    "BSD-3-Clause": "redistribution and use in source .{,2000}endorse or promote",
    "BSD-2-Clause": "redistribution and use in source and binary forms",
    "ISC": "permission to use copy modify and (or )?distribute .{,99}granted provided that",
    "0BSD": "permission to use copy modify and or distribute this software for any purpose",
    "BSL-1.0": "boost software license version 1 0",
    "CC0-1.0": "cc0 1 0 universal",
    "PSF-2.0": "python software foundation license",
    "Unlicense": "free and unencumbered software released into the public domain",
    "Zlib": "altered source versions must be plainly marked",
}
# These only name a licence, so they count where no wording above is found.
_MENTIONS = {
    "AGPL": r"\b(gnu agpl|(under (the )?|licen[cs]e )agpl)",
    "LGPL": r"\b(gnu lgpl|(under (the )?|licen[cs]e )lgpl)",
    "GPL": r"\b(gnu gpl|(under (the )?|licen[cs]e )gpl)",
    "MIT": r"\bunder the mit licen[cs]e",
}
# These quote or extend a permissive licence, so they count wherever they stand.
_RESTRICTIONS = re.compile(
    "(business source|functional source|elastic|server side public) license|commons clause"
)
KNOWN = (*_PHRASES, "MIT-0", "permissive")


class LicenceFilter:
    """A file's SPDX tag decides, else a notice in its header, else the nearest licence files."""

    def __init__(self, allowed: Iterable[str]) -> None:
        names = [name.lower() for name in allowed]
        names += [name.lower() for name in PERMISSIVE if "permissive" in names]
        self._allowed = set(names)
        self._folders: dict[Path, str | None] = {}

    def objection(self, text: str, folders: Iterable[Path]) -> str:
        """Empty if the licence is allowed. `folders` run from the file's own outwards."""
        verdict = self._judge(text[:HEADER])
        for folder in folders:
            if verdict is not None:
                break
            if folder not in self._folders:
                try:
                    self._folders[folder] = self._judge_folder(folder)
                except OSError:
                    self._folders[folder] = NOT_RECOGNISED
            verdict = self._folders[folder]
        return NOT_FOUND if verdict is None else verdict

    def _judge_folder(self, folder: Path) -> str | None:
        """Nothing says whether several files are a choice or a sum, so each must be allowed."""
        verdicts = []
        for path in folder.iterdir():
            if LICENCE_FILE.fullmatch(path.name) and path.is_file():
                with path.open("rb") as file:
                    head = file.read(1 << 16)
                verdict = self._judge(head.decode(detect_encoding(head), "replace"))
                verdicts.append(NOT_RECOGNISED if verdict is None else verdict)
        return max(verdicts, key=(ALLOWED, *REFUSALS).index, default=None)

    def _judge(self, text: str) -> str | None:
        plain = re.sub(r"[\W_]+", " ", text.lower())
        if (tag := _TAG.search(text)) and (words := re.findall(r"\w[\w.+:-]*|[()]", tag[1])):
            allowed = self._either([word.lower() for word in reversed(words[:200])])
        elif _RESTRICTIONS.search(plain):
            allowed = False
        elif name := _named_first(_PHRASES, plain) or _named_first(_MENTIONS, plain):
            allowed = self._allows_name(name.lower())
        else:
            return None
        return ALLOWED if allowed else NOT_ALLOWED

    def _allows_name(self, name: str) -> bool:
        """`GPL` stands for every version of it."""
        return bool({name, re.sub(r"^([al]?gpl|epl)-.*", r"\1", name)} & self._allowed)

    def _either(self, words: list[str]) -> bool:
        """Take an SPDX expression off the end of `words`. AND binds tighter than OR."""
        any_choice, this_choice = False, True
        while words and (word := words.pop()) != ")":
            if word == "or":
                any_choice, this_choice = any_choice or this_choice, True
            elif word == "with":  # an exception only grants more
                del words[-1:]
            elif word != "and":
                this_choice &= self._either(words) if word == "(" else self._allows_name(word)
        return any_choice or this_choice


def _named_first(phrases: dict[str, str], plain: str) -> str | None:
    """Licences quote one another further down. At one place, the earlier phrase is the closer."""
    places = {name: found.start() for name in phrases if (found := re.search(phrases[name], plain))}
    return min(places, key=places.__getitem__, default=None)
