"""Rows of cells set in columns. Those numbered in `left` align left, and the others right."""

from collections.abc import Container, Sequence
from itertools import zip_longest

Rows = Sequence[Sequence[str]]


def plain_table(rows: Rows, left: Container[int] = (0,), least: Sequence[int] = ()) -> str:
    """For a terminal. `least` gives the first columns' smallest widths."""
    return "\n".join("  ".join(row).rstrip(" ") for row in _padded(rows, left, least))


def markdown_table(rows: Rows, left: Container[int] = (), pad: bool = True) -> str:
    """The first row is the heading. With `pad`, the table also reads well in a terminal."""
    heading, *body = _padded(rows, left, ()) if pad else rows
    rule = [
        ("---" if place in left else "---:").rjust(len(cell) if pad else 0, "-")
        for place, cell in enumerate(heading)
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, rule, *body))


def _padded(rows: Rows, left: Container[int], least: Sequence[int]) -> Rows:
    from rich.cells import cell_len

    def fill(place: int, cell: str) -> str:
        gap = " " * (widths[place] - cell_len(cell))
        return cell + gap if place in left else gap + cell

    needed = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    widths = [max(pair) for pair in zip_longest(needed, least, fillvalue=0)]
    return [[fill(place, cell) for place, cell in enumerate(row)] for row in rows]
