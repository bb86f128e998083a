"""Whether an entry's own figures bear out that it scored the challenge's validation set."""

import math

from bese.data.official import OFFICIAL_VAL_BYTES
from model.submit.leaderboard.fields import Fields, as_count, first, places_of

VAL_BYTES_KEYS = ("val_bytes", "val_byte_count", "val_bytes_total", "validation_bytes")
BYTE_TOLERANCE = 1e-3  # other scripts drop the last part of a window, and round what they print


def bytes_scored(loss: float, bpb: float, tokens: float) -> float:
    """bpb = loss * tokens / (ln 2 * bytes), solved for the bytes."""
    return loss * tokens / (math.log(2) * bpb)


def is_official_count(count: float, tolerance: float = BYTE_TOLERANCE) -> bool:
    return abs(count / OFFICIAL_VAL_BYTES - 1) <= tolerance


def other_byte_count(rows: list[Fields], loss: float | None, bpb: float | None) -> str | None:
    """A note on the first count that is not the official one. The file's row is before its seeds'.

    Only this package writes `official_validation`, and it counts the bytes exactly.
    """
    official = f"the official validation set has {OFFICIAL_VAL_BYTES:,}"
    tolerance = 0 if "official_validation" in rows[0] else BYTE_TOLERANCE
    for count in (as_count(first(row, VAL_BYTES_KEYS)) for row in rows):
        if count and not is_official_count(count, tolerance):
            return f"it scored {count:,} bytes, and {official}"
    for tokens in (as_count(row.get("val_tokens")) for row in rows):
        if tokens and loss and bpb:
            rounding = sum(10.0 ** -max(places_of(each), 3) / each for each in (loss, bpb))
            count_implied = bytes_scored(loss, bpb, tokens)
            if not is_official_count(count_implied, BYTE_TOLERANCE + rounding):
                return f"its loss, tokens and bpb imply {count_implied:,.0f} bytes, and {official}"
    return None
