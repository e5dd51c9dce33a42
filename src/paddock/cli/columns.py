"""Ratings as plain columns of text."""

from collections.abc import Sequence

from rich.cells import cell_len

UNKNOWN = "-"


def tabulate(header: Sequence[str], rows: Sequence[Sequence[str]], alignment: str) -> str:
    """`alignment` has a `<` or a `>` for each column."""
    lines = [header, *rows]
    widths = [max(cell_len(line[index]) for line in lines) for index in range(len(header))]

    def pad(cell: str, width: int, side: str) -> str:
        space = " " * (width - cell_len(cell))
        return cell + space if side == "<" else space + cell

    return "\n".join("  ".join(map(pad, line, widths, alignment)).rstrip() for line in lines)


def rating_cells(rating: float | None, low: float | None, high: float | None) -> tuple[str, str]:
    if rating is None or low is None or high is None:
        return UNKNOWN, UNKNOWN
    return f"{rating:.0f}", f"{low:.0f} to {high:.0f}"


def describe_length_effect(elo: float) -> str:
    return (
        f"\nLength is controlled for: a reply twice as long as the other is worth {elo:+.0f} Elo."
    )
