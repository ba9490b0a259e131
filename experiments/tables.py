"""Markdown tables, printed a row at a time, so that a long job shows each result as it comes."""

import math

from spg_support.show import say


def as_text(cell: object) -> str:
    """A float gets two decimals. NaN stands for a figure that was not measured."""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.2f}"
    return str(cell)


def percent(*shares: float, between: str = ", ") -> str:
    """Shares from 0 to 1, as a cell."""
    return between.join(f"{100 * share:.1f}" for share in shares)


def print_row(*cells: object) -> None:
    say(f"| {' | '.join(as_text(cell) for cell in cells)} |")


def print_header(*titles: str) -> None:
    say("")
    print_row(*titles)
    say("|" + "---|" * len(titles))
