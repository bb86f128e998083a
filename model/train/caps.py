"""Which caps a run's figures break, whether they were measured or foretold."""

from dataclasses import dataclass
from typing import Literal

from model.config import MAX_BYTES, MAX_SECONDS, Config


@dataclass(frozen=True)
class Cap:
    name: Literal["training", "scoring", "size"]
    figure: float
    limit: float

    def __str__(self) -> str:
        if self.name == "size":
            return f"size is {self.figure:,.0f} bytes, over the cap of {self.limit:,.0f}"
        return f"{self.name} takes {self.figure:.3f} s, over the cap of {self.limit:g} s"


def broken_caps(
    train_seconds: float, eval_seconds: float, bytes_total: int, config: Config
) -> list[Cap]:
    """Each limit is the challenge's, or the run's own if that is lower."""
    caps = [
        Cap("training", train_seconds, min(config.train.max_seconds or MAX_SECONDS, MAX_SECONDS)),
        Cap("scoring", eval_seconds, MAX_SECONDS),
        Cap("size", bytes_total, min(config.export.max_bytes, MAX_BYTES)),
    ]
    return [cap for cap in caps if cap.figure > cap.limit]
