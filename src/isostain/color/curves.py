"""Monotone cubic splines through paired statistics."""

import numpy as np
from numpy.typing import NDArray

from isostain._shared.kernels import kernel
from isostain.color.pixels import Floats

_MIN_KNOT_SPACING = 1e-4


def apply_monotone_spline(
    values: Floats, source: Floats, target: Floats, max_gain: float
) -> NDArray[np.float32]:
    """Map each row of `values` (k, n) by a monotone cubic spline from its `source` to its `target` knots (k, m).

    Knots are in increasing order. The spline passes through the first, and deviates from later ones only to keep
    the slope between knots from 1 / `max_gain` to `max_gain`. Outside the knots its slope is 1.
    """
    if source.shape != target.shape or len(source) != len(values):
        raise ValueError(
            f"source {source.shape} and target {target.shape} must both have shape ({len(values)}, m)"
        )
    source, target = (np.ascontiguousarray(knots, np.float64) for knots in (source, target))
    values = np.ascontiguousarray(values, np.float32)
    out = np.empty_like(values)
    for row in range(len(values)):
        _evaluate_spline(values[row], *_fit_spline(source[row], target[row], float(max_gain)), out[row])
    return out


@kernel
def _fit_spline(source: Floats, target: Floats, max_gain: float) -> tuple[Floats, Floats, Floats]:
    """Return x, y and the slope at each distinct knot."""
    x, y, slopes = source.copy(), target.copy(), np.ones(len(source))
    last, previous_slope = 0, 1.0
    for i in range(1, len(source)):
        run = source[i] - x[last]
        if run > _MIN_KNOT_SPACING:
            slope = min(max((target[i] - y[last]) / run, 1 / max_gain), max_gain)
            # The harmonic mean cannot overshoot.
            slopes[last] = 2 * previous_slope * slope / (previous_slope + slope)
            x[last + 1], y[last + 1] = source[i], y[last] + slope * run
            last, previous_slope = last + 1, slope
    slopes[last] = 2 * previous_slope / (previous_slope + 1)
    return x[: last + 1], y[: last + 1], slopes[: last + 1]


@kernel
def _evaluate_spline(values: Floats, x: Floats, y: Floats, slopes: Floats, out: Floats) -> None:
    segment, last = 0, len(x) - 1
    for i in range(len(values)):
        value = values[i]
        if value <= x[0]:
            out[i] = y[0] + value - x[0]
        elif value < x[last]:
            # Consecutive values are similar, so the search starts from the previous segment.
            while value < x[segment]:
                segment -= 1
            while value > x[segment + 1]:
                segment += 1
            run, rise = x[segment + 1] - x[segment], y[segment + 1] - y[segment]
            t = (value - x[segment]) / run
            curvature = (1 - t) * (slopes[segment] * run - rise) - t * (slopes[segment + 1] * run - rise)
            out[i] = y[segment] + t * (rise + (1 - t) * curvature)
        else:
            out[i] = y[last] + value - x[last]
