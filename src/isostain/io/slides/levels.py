"""Determine the downsample factor of each level of a pyramid."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from isostain.io.slides.base import Level

_SPACING_TOLERANCE = 0.02  # relative; files round their pixel sizes, some to two or three digits
_MAX_LEVEL_RATIO = 32  # between consecutive levels; a larger ratio means a default spacing such as 72 dpi

type Size = tuple[int, int]
"""A width and a height, in pixels."""


class StoredLevel(NamedTuple):
    """A level as its file describes it."""

    size: Size
    tile_shape: Size | None
    spacing: float | None  #: the pixel size, in any unit that the levels share

    @property
    def is_tile_aligned(self) -> bool:
        """Whether `size` is a multiple of `tile_shape`, and so may include padding."""
        if self.tile_shape is None:
            return False
        return self.size[0] % self.tile_shape[0] == self.size[1] % self.tile_shape[1] == 0


def find_levels(stored_levels: Sequence[StoredLevel]) -> dict[int, Level]:
    """Return the usable levels, keyed by their index in `stored_levels`, which starts at full resolution.

    Philips files, and files converted from them, pad each level to whole tiles, so the size ratio is not the
    downsample factor. Such a level is cropped to its content, or omitted if its factor is unknown.
    """
    base = stored_levels[0]
    levels, has_padding = {0: Level(*base.size, 1.0)}, False
    for index, level in enumerate(stored_levels[1:], 1):
        previous_factor = levels[max(levels)].downsample
        factor: float | None = _compute_size_ratio(base.size, level.size)
        size = level.size
        if level.tile_shape and level.is_tile_aligned:
            factor = _infer_padded_factor(base, level, level.tile_shape, previous_factor, has_padding)
            if factor:
                size = min(size[0], ceil(base.size[0] / factor)), min(size[1], ceil(base.size[1] / factor))
            has_padding |= size != level.size
        if factor and factor > previous_factor:
            levels[index] = Level(*size, factor)
    return levels


def covers_same_area(base: StoredLevel, level: StoredLevel) -> bool:
    """Return whether `level` covers the area of `base`, allowing for rounding and tile padding."""
    if not (base.spacing and level.spacing):
        return has_same_aspect_ratio(base.size, level.size) or level.is_tile_aligned
    factor = level.spacing / base.spacing
    for axis in (0, 1):
        expected = base.size[axis] / factor
        tolerance = 2 + 2 * _SPACING_TOLERANCE * expected
        base_padding = 2 * base.tile_shape[axis] / factor if base.tile_shape and base.is_tile_aligned else 0
        level_padding = 2 * level.tile_shape[axis] if level.tile_shape and level.is_tile_aligned else 0
        if not -tolerance - base_padding <= level.size[axis] - expected <= tolerance + level_padding:
            return False
    return True


def has_same_aspect_ratio(base_size: Size, size: Size) -> bool:
    """Return whether the two aspect ratios are equal up to rounding."""
    return abs(size[0] * base_size[1] - size[1] * base_size[0]) <= 2 * sum(base_size)


def find_padded_factors(base_size: Size, size: Size, tile_shape: Size) -> list[int]:
    """Return the powers of two that downsample `base_size` to `size`, after padding to whole tiles."""
    return [
        factor
        for factor in (2**power for power in range(1, 21))
        if all(
            ceil(base_length // factor / step) * step <= length <= ceil(base_length / factor / step) * step
            for base_length, length, step in zip(base_size, size, tile_shape, strict=True)
        )
    ]


def _compute_size_ratio(base_size: Size, size: Size) -> float:
    """Return `base_size` / `size`, snapped to an integer if rounding explains the difference."""
    ratio = (base_size[0] / size[0] + base_size[1] / size[1]) / 2
    rounded = max(round(ratio), 1)
    is_integer = all(abs(base_size[axis] / rounded - size[axis]) < 1 for axis in (0, 1))
    return float(rounded) if is_integer else ratio


def _infer_padded_factor(
    base: StoredLevel, level: StoredLevel, tile_shape: Size, previous_factor: float, has_padding: bool
) -> float | None:
    """Return the downsample factor of a tile-aligned `level`, or None if it is ambiguous.

    `has_padding` is whether any finer level was padded.
    """
    if base.spacing and level.spacing and (factor := level.spacing / base.spacing) > 1 + _SPACING_TOLERANCE:
        if abs(factor / round(factor) - 1) < _SPACING_TOLERANCE:
            factor = float(round(factor))
        matches_size = all(
            -1 <= level.size[axis] - base.size[axis] / factor <= 2 * tile_shape[axis] for axis in (0, 1)
        )
        if matches_size and factor <= _MAX_LEVEL_RATIO * previous_factor:
            return factor
    ratio = _compute_size_ratio(base.size, level.size)
    factors = find_padded_factors(base.size, level.size, tile_shape)
    candidates = [factor for factor in factors if factor > previous_factor]
    is_unpadded = not has_padding and has_same_aspect_ratio(base.size, level.size)
    if is_unpadded and (ratio.is_integer() or not candidates):
        return ratio
    return float(candidates[0]) if len(candidates) == 1 and base.is_tile_aligned else None
