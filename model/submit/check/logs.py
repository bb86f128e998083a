"""Reading the usual lines of a training log, ours or anyone's."""

import re
from dataclasses import dataclass
from pathlib import Path

from bese.text_files import decode_text

NUMBER = r"(\d+(?:\.\d+)?)"
SCORE_LINE = re.compile(rf"val_loss[:=] ?{NUMBER}[ ,]+val_bpb[:=] ?{NUMBER}")


@dataclass(frozen=True)
class TrainLog:
    path: Path
    text: str

    @staticmethod
    def read(path: Path) -> "TrainLog":
        return TrainLog(path, decode_text(path.read_bytes(), errors="replace"))

    def word(self, key: str) -> str | None:
        """What follows the last `key:` in the log."""
        found = re.findall(rf"\b{key}:(\S+)", self.text)
        return found[-1] if found else None

    def numbers(self, pattern: str) -> list[float]:
        """The number that stands at # in each match of `pattern`."""
        return [float(found) for found in re.findall(pattern.replace("#", NUMBER), self.text)]

    def last(self, pattern: str) -> float | None:
        found = self.numbers(pattern)
        return found[-1] if found else None

    def seconds(self, key: str) -> float | None:
        ms = self.last(rf"{key}: ?#ms")
        return None if ms is None else ms / 1000

    @property
    def scores(self) -> list[tuple[float, float]]:
        """Each (val_loss, val_bpb), in order. The last is the final one."""
        return [(float(loss), float(bpb)) for loss, bpb in SCORE_LINE.findall(self.text)]

    @property
    def train_seconds(self) -> float | None:
        return max((ms / 1000 for ms in self.numbers(r"train_time: ?#ms")), default=None)

    @property
    def eval_seconds(self) -> float | None:
        """Of the last scoring pass, which gives the final score."""
        return self.seconds("eval_time")

    @property
    def bytes_total(self) -> float | None:
        return self.last(r"Total submission size[^:\n]*: # bytes")

    @property
    def bytes_code(self) -> float | None:
        return self.last(r"Code size: # bytes")

    @property
    def val_tokens(self) -> float | None:
        return self.last(r"val_tokens: ?#") or self.last(r"val_loader:[^\n]* tokens:#")
