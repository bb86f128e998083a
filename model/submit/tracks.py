"""The challenge's two tracks, and what the record track asks of a run."""

import re

from model.config import MAX_BYTES, MAX_SECONDS

RECORD_TRACK = "10min_16mb"
NON_RECORD_TRACK = "non_record_16mb"


def is_eight_h100s(hardware: str) -> bool:
    pattern = r"(?<!\d)8\s*[x×]\s*(nvidia\s+)?h100|h100.*[x×]\s*8(?!\d)"
    return all(re.search(pattern, part, re.IGNORECASE) for part in hardware.split(";"))


def track_of(comparable: bool, hardware: str, size: float, *seconds: float) -> str:
    """A `comparable` score is lossless, of the official validation set, and of one training."""
    fit = comparable and is_eight_h100s(hardware) and size <= MAX_BYTES
    return RECORD_TRACK if fit and max(seconds) <= MAX_SECONDS else NON_RECORD_TRACK
