"""Markdown tables, printed a row at a time, so that a long job shows each result as it comes."""

import math


def as_text(cell: object) -> str:
    """A float gets two decimals. NaN stands for a figure that was not measured."""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.2f}"
    return str(cell)


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(as_text(cell) for cell in cells)} |", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles), flush=True)
