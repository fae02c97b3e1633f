"""Stain vectors: each stain's optical density in red, green and blue, as the unit rows of an array."""

import math
import operator
import re
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from isostain.color.pixels import Floats
from isostain.errors import InputError

Vectors = Floats
Triple = tuple[float, float, float]

# Ruifrok and Johnston (2001); the DAB is that of Landini's ImageJ plugin, which QuPath also uses.
_HEMATOXYLIN, _EOSIN, _DAB = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.268, 0.570, 0.776)
NAMED_STAINS = {
    "H&E": {"hematoxylin": _HEMATOXYLIN, "eosin": _EOSIN},
    "H-DAB": {"hematoxylin": _HEMATOXYLIN, "dab": _DAB},
    "H&E-DAB": {"hematoxylin": _HEMATOXYLIN, "eosin": _EOSIN, "dab": _DAB},
}
_MIN_VOLUME = 0.03  # of the unit vectors' parallelepiped: the sine of 1.7°
_UNIT_TOLERANCE = 0.015  # in the length of a unit vector that was rounded to two decimals


@dataclass(frozen=True, eq=False)
class Stains:
    """Two or three stain vectors, with their names and an optional white point."""

    vectors: Vectors  #: (2 or 3, 3), unit rows
    names: tuple[str, ...]
    white: Triple | None = None  #: the white point from 0 to 255, if known

    @classmethod
    def from_value(cls, value: Self | str | ArrayLike) -> Self:
        """Parse a name in `NAMED_STAINS`, vectors as rows or columns (also as text), or a QuPath script."""
        if isinstance(value, cls):
            return value
        if not isinstance(value, str):
            return cls._from_rows(_as_rows(value))  # type: ignore[arg-type]
        if named := NAMED_STAINS.get(value.strip().upper()):
            return cls._from_rows(list(named.values()), tuple(named))
        try:
            return (
                cls._from_qupath(value)
                if "Values 1" in value
                else cls._from_rows(_as_rows(_parse_table(value)))
            )
        except InputError:
            raise
        except (ValueError, KeyError) as error:
            raise InputError(
                f"cannot read the stains {value[:60]!r}: pass one of {', '.join(NAMED_STAINS)}, three numbers"
                " for each stain, or QuPath's setColorDeconvolutionStains line"
            ) from error

    @classmethod
    def _from_qupath(cls, script: str) -> Self:
        code = re.sub(r"(?m)^\s*(//.*|/\*(?s:.*?)\*/)", "", script).replace('\\"', '"')  # without comments
        objects = (text for text in re.findall(r"\{[^{}]*\}", code) if "Values 1" in text)
        fields, *duplicates = (msgspec.json.decode(text, type=dict[str, str]) for text in objects)
        if any(duplicate != fields for duplicate in duplicates):
            raise InputError("the script sets the stains more than once: pass only one of those lines")
        indices = (1, 2, 3) if "Values 3" in fields else (1, 2)
        red, green, blue = _parse_numbers(fields["Background"])
        if not all(1 <= level <= 255 for level in (red, green, blue)):
            raise InputError(f"the stains' background must be from 1 to 255, got {fields['Background']!r}")
        # Names become parts of file names.
        names = tuple(re.sub(r"\W+", "-", fields[f"Stain {index}"].lower())[:40] for index in indices)
        if len({*names, "residual"} if len(indices) == 2 else set(names)) < 3:
            raise InputError(f"the stains need different names, got {', '.join(names)}")
        return cls._from_rows(
            [_parse_numbers(fields[f"Values {index}"]) for index in indices], names, (red, green, blue)
        )

    @classmethod
    def _from_rows(cls, rows: ArrayLike, names: tuple[str, ...] = (), white: Triple | None = None) -> Self:
        vectors = _as_finite(rows)
        if vectors.shape not in ((2, 3), (3, 3)):
            raise InputError(f"expected R, G, B for each of 2 or 3 stains, got shape {vectors.shape}")
        if len(vectors) == 3 and not vectors[2].any():  # how ImageJ and HistomicsTK write "no third stain"
            vectors, names = vectors[:2], names[:2]
        if (vectors[:2].sum(axis=1) <= 0).any():
            raise InputError(f"stain vectors must have positive optical density, got {vectors[:2].tolist()}")
        vectors = normalize_vectors(vectors)
        volume = np.linalg.det(vectors @ vectors.T)
        if not volume > _MIN_VOLUME**2:
            raise InputError(f"the stain vectors {vectors.round(3).tolist()} are too alike to be separated")
        return cls(vectors, names or ("stain-1", "stain-2", "stain-3")[: len(vectors)], white)

    @property
    def channels(self) -> tuple[str, ...]:
        """The names of the three concentrations: two stains leave a "residual"."""
        return (*self.names, "residual")[:3]


def _as_finite(numbers: ArrayLike) -> Vectors:
    try:
        return np.asarray_chkfinite(numbers, np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(f"stain vectors must be rows of finite numbers: {error}") from error


def _as_rows(value: ArrayLike) -> Vectors:
    """Return one stain per row. Macenko's code, torchstain and HistomicsTK store one per column.

    If the shape is ambiguous, the input is transposed when only its columns have unit length.
    """
    numbers = _as_finite(value)
    if numbers.shape == (3, 2):
        return numbers.T
    if numbers.shape not in ((6,), (9,), (3, 3)):
        return numbers
    rows, columns = numbers.reshape(-1, 3), numbers.reshape(3, -1).T
    row_error, column_error = (
        max((abs(math.hypot(*vector) - 1) for vector in vectors if vector.any()), default=0)
        for vectors in (rows, columns)
    )
    return columns if column_error < _UNIT_TOLERANCE < row_error else rows


def _parse_table(text: str) -> list[float] | list[list[float]]:
    """Parse rows delimited by brackets, newlines or semicolons; or by commas, if spaces delimit the numbers."""
    text = re.sub(r"\b(np\.|numpy\.|torch\.)?(array|tensor)\(", "(", text)
    rows = [row for line in re.split(r"[\])\n\r;]", text) if (row := _parse_numbers(line))]
    if len(rows) == 1:
        rows = [row for chunk in text.split(",") if (row := _parse_numbers(chunk))]
    flat = len(rows) == 1 or all(len(row) == 1 for row in rows)
    return [number for row in rows for number in row] if flat else rows


def _parse_numbers(text: str) -> list[float]:
    return [float(word) for word in re.findall(r"[^\s,;()\[\]]+", text)]


def normalize_vectors(vectors: Vectors) -> Vectors:
    return vectors / np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))


def make_mixing_matrix(vectors: Vectors) -> Vectors:
    """Return the (3, 3) matrix from concentrations to optical density. Two stains get an orthogonal residual."""
    if len(vectors) == 3:
        return vectors.T
    first, second = vectors.tolist()
    return np.array([first, second, _compute_normal(first, second)]).T


def make_unmixing_matrix(vectors: Vectors) -> Vectors:
    """Invert the mixing matrix. For two stains, its first two rows give the least-squares concentrations.

    Cross products are used because a LAPACK call costs more than the arithmetic.
    """
    first, second, *remaining = vectors.tolist()
    third = remaining[0] if remaining else _compute_normal(first, second)
    rows = [_cross_product(second, third), _cross_product(third, first), _cross_product(first, second)]
    return np.array(rows) / sum(map(operator.mul, first, rows[0], strict=True))


def _cross_product(first: list[float], second: list[float]) -> list[float]:
    (a, b, c), (d, e, f) = first, second
    return [b * f - c * e, c * d - a * f, a * e - b * d]


def _compute_normal(first: list[float], second: list[float]) -> list[float]:
    length = math.hypot(*(normal := _cross_product(first, second)))
    return [component / length for component in normal]


MACENKO_VECTORS = normalize_vectors(np.array([(0.5626, 0.7201, 0.4062), (0.2159, 0.8012, 0.5581)]))
"""The hematoxylin and eosin that most implementations of Macenko's method take as their reference."""

TYPICAL_VECTORS = normalize_vectors(np.array([(0.60, 0.73, 0.33), (0.19, 0.90, 0.39)]))
"""Typical hematoxylin and eosin vectors across scanners: the center of the simulated stainings."""

_MIN_SEPARATION = math.radians(5)
_CERTAIN_EOSIN_RATIO, _LIKELY_EOSIN_RATIO = 0.4, 0.6  # ratios of red to green optical density


def as_h_and_e(pair: Vectors) -> Vectors:
    """Order two estimated vectors as hematoxylin, which has the higher red to green ratio, then eosin.

    Nearly parallel vectors, or two eosin-like ones, are merged, and `MACENKO_VECTORS` supplies the missing stain.
    """
    pair = normalize_vectors(pair)
    if pair[0, 0] * pair[1, 1] < pair[1, 0] * pair[0, 1]:
        pair = pair[::-1]
    if pair[0] @ pair[1] < math.cos(_MIN_SEPARATION) and pair[0, 0] > _CERTAIN_EOSIN_RATIO * pair[0, 1]:
        return pair
    merged, pair = normalize_vectors(pair.sum(axis=0)), MACENKO_VECTORS.copy()
    pair[int(merged[0] < _LIKELY_EOSIN_RATIO * merged[1])] = merged
    return pair
