"""The outcome of checking one rule."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    status: Literal["PASS", "FAIL", "SKIP"]
    detail: str


def verdict(faults: list[str], otherwise: str) -> Finding:
    return Finding("FAIL", "; ".join(faults)) if faults else Finding("PASS", otherwise)


def unchecked(reason: str) -> Finding:
    return Finding("SKIP", f"could not check: {reason}")
