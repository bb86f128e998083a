"""What a person asks for in place of a config: text, minutes and a size. See planning.py."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from bese.errors import BeseError
from model.config import MAX_BYTES
from model.settings import FlagParser, Flags, Settings

LEAST_SIZE = 10_000  # bytes. The smallest plan's file fits in these, whatever the text.
USUAL_MINUTES, MOST_MINUTES = 3.0, 1e6
UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def parse_size(size: str | int) -> int:
    """Bytes, of a number such as 320000 or a text such as 1.5MB."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([kmg]i?)?b?", str(size).strip().lower())
    if not found:
        raise BeseError(f"--size is {size!r}. Give bytes, such as 500kB, 1MB or 320000.")
    return round(float(found[1]) * UNITS[found[2] or ""])


@dataclass(frozen=True)
class Wish:
    text: Sequence[str] = ()
    val: Sequence[str] = ()
    field: Sequence[str] = ()
    minutes: float | None = None
    size: int | None = None

    def __post_init__(self) -> None:
        if self.minutes is not None and not 0 < self.minutes < MOST_MINUTES:
            raise BeseError(f"--minutes is {self.minutes:g}. Give a number above 0, such as 3.")
        if self.size is not None and self.size < LEAST_SIZE:
            raise BeseError(
                f"--size is {self.size:,} bytes, and no model fits in so few. The least that works "
                f"is {LEAST_SIZE // 1000}kB."
            )
        if (self.val or self.field) and not self.text:
            raise BeseError("--val and --field go with text to train on. Name its files first.")

    def __bool__(self) -> bool:
        return bool(self.text or self.minutes or self.size)

    @property
    def piped(self) -> bool:
        return "-" in (*self.text, *self.val)

    def settings(self) -> Settings:
        """They beat the environment's, and --set beats them."""
        limits: Settings = {"train.max_seconds": 60.0 * self.minutes} if self.minutes else {}
        if self.size:
            limits["export.max_model_bytes"] = self.size
            limits["export.max_bytes"] = max(self.size, MAX_BYTES)
        return limits | ({"data.path": ""} if self.text else {})


class WishParser(FlagParser):
    """The training flags, with those that the submission script does without."""

    def __init__(self, *unlisted: str, **options: Any) -> None:
        super().__init__(*unlisted, **options)
        add = self.add_argument_group("With no --config, these make a plan").add_argument
        add("text", nargs="*", metavar="INPUT", help="Files, folders, globs, or - for a pipe.")
        add("--minutes", type=float, metavar="M", help="How long to train. Default: 3.")
        add("--size", metavar="1MB", help="The model file's cap. Default: 16MB.")
        several: dict[str, Any] = {"action": "extend", "default": []}
        add("--val", nargs="+", metavar="INPUT", help="Default: some is held out.", **several)
        add("--field", nargs=1, metavar="NAME", help="The field that holds the text.", **several)


def parse_wish(arguments: Sequence[str]) -> tuple[Flags, Wish]:
    given = vars(WishParser(add_help=False).parse_intermixed_args(arguments))
    if given["size"] is not None:
        given["size"] = parse_size(given["size"])
    wish = Wish(**{item.name: given.pop(item.name) for item in fields(Wish)})
    flags = Flags(**given)
    flags.assignments = [f"{k}={v}" for k, v in wish.settings().items()] + flags.assignments
    return flags, wish
