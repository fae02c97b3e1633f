"""Tables of results, for the terminal, the report and the docs."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        """Format as Markdown, aligned so that it also reads as plain text."""
        lines = [
            [escape_unprintable(cell).replace("|", r"\|") for cell in row]
            for row in (self.header, *self.rows)
        ]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)

    def split_to_width(self, width: int) -> Iterator[Table]:
        """Split by columns into tables of at most `width` characters, each with the first column."""
        start = 1
        for end in range(2, len(self.header) + 1):
            if end == len(self.header) or str(self._select_columns(start, end + 1)).index("\n") > width:
                yield self._select_columns(start, end)
                start = end

    def _select_columns(self, start: int, end: int) -> Table:
        header, *rows = ([row[0], *row[start:end]] for row in (self.header, *self.rows))
        return Table(self.title, header, rows)


def format_cell(*values: float, digits: int = 3) -> str:
    """Join `values` with slashes, with a dash for each NaN."""
    return " / ".join("–" if np.isnan(value) else f"{value:.{digits}f}" for value in values)


def round_for_csv(values: Iterable[float]) -> list[float | None]:
    return [None if np.isnan(value) else round(float(value), 5) for value in values]


def drop_nan(values: ArrayLike) -> np.ndarray:
    """Return the values that are not NaN, or one NaN if there are none, where NumPy's nan-functions would warn."""
    array = np.asarray(values, float)
    array = array[~np.isnan(array)]
    return array if array.size else np.full(1, np.nan)


def escape_unprintable(text: object) -> str:
    """Replace control characters and undecodable bytes with escape sequences."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in str(text)
    )
