"""Constrain a method's color mapping, so that a poor measurement cannot produce implausible colors.

The color proposed for each LUT node is split into luma and chroma. Luma is replaced by one increasing tone curve of
a positive combination of R, G and B, fitted to the proposal on the source's own colors, so a color that is darker in
every channel stays darker. Chroma is the proposal's, clipped. It is a complex number whose angle is the hue: red is
at 0°, eosin near 25°, hematoxylin near 95° and blue at 120°.

The limits are design choices, not fitted to data; a pair gives the start and end of a smoothstep.
docs/normalizing.md states what they guarantee.
"""

import cmath
import math
from typing import NamedTuple, Self

import numpy as np

from isostain._shared.kernels import inline_kernel, kernel
from isostain.color.density import from_density
from isostain.color.lut import ColorFunction
from isostain.color.pixels import Floats

Color = tuple[float, float, float]
# Rows of `features`: luma and chroma (two rows) of the input and output; input red; blood and red ink scores.
_LUMA_IN, _CHROMA_IN, _LUMA_OUT, _CHROMA_OUT, _RED, _BLOOD_SCORE, _INK_SCORE = 0, 1, 3, 4, 6, 7, 8
_CURVE_IN = _RED  # later overwritten with the tone curve's input, a mix of luma and red

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601
# The tone colors are the source's mean optical density in each of _TONE_BINS luma bins.
_TONE_BINS, _TONE_PIXELS = 12, 2048
_MIN_BIN_FRACTION = 0.002  # a bin with a smaller fraction of the tissue may be debris, and is dropped

# Tone curve. Luma is relative to the white point.
# Borders and ink below the black point are unchanged. It is level 8 to 24, and lower for darker tissue.
_BLACK_POINT = (0.033, 0.1)
# Luma above this is background noise: for a source without background, and for one with enough of it.
_BACKGROUND_LUMA = (0.985, 0.94)
_ENOUGH_BACKGROUND = 0.05  # of the source's area
_MIN_SLOPE = 0.35  # of the tone curve, in log-log coordinates
_MAX_SLOPE = 2.8  # from the black point; more would amplify the noise in dark nuclei
_MAX_RED_WEIGHT = 0.6  # in the output luma; the red channel shows hematoxylin alone
# That weight is estimated by adding density to the tone colors: in red, then in green and blue.
_PERTURBATIONS = np.array([(0, 0, 0), (0.06, 0, 0), (0, 0.06, 0.06)], np.float32).T[..., None]

# Saturation may fall to _MIN_SATURATION or, if it is already low, by the factor _MIN_GAIN.
_MIN_SATURATION, _MIN_GAIN = 0.3, 0.7
# Under a dim white point, colors near it are midtones, and would look gray at that saturation. So the floor on
# chroma rises to _MIN_CHROMA as the luma of the output's white point falls through _DIM_WHITE.
_MIN_CHROMA, _DIM_WHITE = 0.09, (0.95, 0.88)
_MAX_GAIN = 2.5
# Chroma also grows when a dark color is lightened. More than this would amplify the noise in dark nuclei.
_MAX_CHROMA_GAIN, _MAX_ADDED_CHROMA = 3.5, 0.18

# Hue. No color is rotated out of the H&E range, from _RED_LIMIT to _BLUE_LIMIT.
_MAX_ROTATION = math.tan(math.radians(55))
_RED_LIMIT, _MAUVE, _BLUE_LIMIT = (cmath.rect(1, math.radians(angle)) for angle in (14, 64, 132))
_STROMA_OFFSET = (0.05, 0.25)  # sine of the angle from the stroma's hue that permits rotating past mauve
# A color with chroma under _GRAY_CHROMA has no hue to rotate. It may get a slight purple tint instead.
_PURPLE, _MAX_TINT = complex(0.34, 0.94), 0.05
_GRAY_CHROMA = (0.04, 0.16)
_BLOOD = (0.38, 0.6)  # (red − blue) / red, from red eosin to blood
_BLOOD_ROTATION, _BLOOD_SATURATION = math.tan(math.radians(12)), 0.9

# Ink. The mapping fades out for hues outside H&E: beyond saffron and red blood cells, or the bluest nuclei.
_ORANGE = cmath.rect(1, math.radians(-40))
_MIN_INK_HUE, _NUCLEAR_HUE_MARGIN = math.radians(110), math.radians(10)
_INK = (0.01, 0.07)  # the chroma beyond those hues over which the map fades out
_RED_INK = (0.55, 0.72)  # the same for red − max(green, blue), which is lower in blood
# The tone change fades out more slowly, up to chroma = this × luma, or tissue under thin ink would be mottled.
_INK_TONE = 0.25


class ColorStatistics(NamedTuple):
    """The colors of a source, on which a method's mapping is constrained. The defaults are typical of H&E."""

    #: (3, k): the mean optical density in each luma bin, darkest first
    tone_colors: Floats = np.outer((0.45, 0.8, 0.4), (2.5, 1.5, 0.8, 0.3)).astype(np.float32)
    border_level: float = 0.0  #: the level of any dark border, which is unchanged if the tissue is lighter
    background_fraction: float = 1.0  #: of the source's area

    @classmethod
    def from_density(cls, density: Floats, border_level: float, background_fraction: float) -> Self:
        """Compute the statistics from the optical density (3, n) of the source's tissue."""
        sums = np.zeros((4, _TONE_BINS), np.float32)
        _accumulate_tone_bins(density, 1 + density.shape[1] // _TONE_PIXELS, sums)
        sums = sums.compress(sums[3] > _MIN_BIN_FRACTION, axis=1)
        return cls(sums[:3] / sums[3], border_level, background_fraction)


@kernel
def _accumulate_tone_bins(density: Floats, step: int, sums: Floats) -> None:
    """Accumulate `density` (3, n) by luma bin, darkest first. The last row of `sums` gets each bin's fraction."""
    weight = np.float32(step / density.shape[1])
    for i in range(0, density.shape[1], step):
        tone = max(
            _to_luma(np.float64(density[0, i]), np.float64(density[1, i]), np.float64(density[2, i])), 0.0
        )
        position = _TONE_BINS / (1 + tone * (1 + tone / 2))  # approximates exp(−tone), in bins
        index = np.uintp(min(position, _TONE_BINS - 1.0))
        sums[3, index] += weight
        for channel in range(3):
            sums[channel, index] += weight * density[channel, i]


def constrain_mapping(
    proposal: ColorFunction, statistics: ColorStatistics, white: Floats, new_white: Floats, h_and_e: bool
) -> ColorFunction:
    """Constrain `proposal`, a function of RGB (3, n) from 0 to 1.

    `white` is the source's white point and `new_white` is its mapped value, both from 0 to 255. Hue limits and
    ink preservation apply only if `h_and_e`.
    """
    probe_density = (statistics.tone_colors[:, None] + _PERTURBATIONS).reshape(3, -1)
    probes = from_density(probe_density, white[:, None]) / 255
    input_scale, output_scale = tuple((white / 255).tolist()), tuple((new_white / 255).tolist())
    background = min(statistics.background_fraction / _ENOUGH_BACKGROUND, 1)
    highlight = _BACKGROUND_LUMA[0] + (_BACKGROUND_LUMA[1] - _BACKGROUND_LUMA[0]) * background
    min_luma, min_relative_luma = np.dot((probes[:, 0], probes[:, 0] / input_scale), _LUMA).tolist()
    black = max(
        min(max(min_relative_luma / 5, _BLACK_POINT[0]), _BLACK_POINT[1]),
        min(statistics.border_level / 255, 0.55 * min_luma),
    )

    def apply_constrained(colors: Floats) -> Floats:
        inputs = np.concatenate([colors, probes], axis=1, dtype=np.float32)  # one call is cheaper than two
        features, out = np.empty((9, inputs.shape[1]), np.float32), np.empty(colors.shape, np.float32)
        proposed = np.ascontiguousarray(proposal(inputs), np.float32)
        _compute_features(inputs, proposed, input_scale, output_scale, black, features)
        counts, curve = (colors.shape[1], statistics.tone_colors.shape[1]), np.zeros((2, _TONE_BINS + 4))
        _apply_tone_curve(features, *counts, black, highlight, curve)
        stroma, ink_hue = _find_reference_hues(features, *counts)
        _compose_output(features, output_scale, black, highlight, h_and_e, stroma, ink_hue, out)
        return out

    return apply_constrained


@kernel
def _compute_features(
    colors: Floats, proposed: Floats, white: Color, new_white: Color, black: float, features: Floats
) -> None:
    """Fill the rows of `features` from `colors` and their `proposed` values."""
    for i in range(colors.shape[1]):
        r, g, b = np.float64(colors[0, i]), np.float64(colors[1, i]), np.float64(colors[2, i])
        red, green, blue = _adapt_white_point(r, g, b, white, new_white, black)
        features[_LUMA_IN, i], features[_CHROMA_IN, i], features[_CHROMA_IN + 1, i] = _to_luma_chroma(
            red, green, blue
        )
        features[_RED, i] = red
        features[_BLOOD_SCORE, i] = _smoothstep((red - blue) / (red + 0.02), *_BLOOD)
        features[_INK_SCORE, i] = _smoothstep(red - max(green, blue), *_RED_INK)
    for i in range(colors.shape[1]):
        features[_LUMA_OUT, i], features[_CHROMA_OUT, i], features[_CHROMA_OUT + 1, i] = _to_luma_chroma(
            proposed[0, i] / new_white[0], proposed[1, i] / new_white[1], proposed[2, i] / new_white[2]
        )


@kernel
def _apply_tone_curve(
    features: Floats, count: int, bin_count: int, black: float, highlight: float, curve: Floats
) -> None:
    """Overwrite the output luma of the first `count` colors. The tone colors and their perturbations follow them."""
    extra_red = (_estimate_red_weight(features, count, bin_count) - _LUMA[0]) / (1 - _LUMA[0])
    for i in range(count + bin_count):
        luma = features[_LUMA_IN, i]
        features[_CURVE_IN, i] = luma + extra_red * (features[_RED, i] - luma)
    for i in range(count):
        features[_LUMA_OUT, i] = max(features[_CURVE_IN, i] - 1.0, 0.0)  # the identity above the white point
    for k in range(_fit_tone_curve(features, count, bin_count, black, highlight, curve)):
        start, end = np.float32(curve[0, k]), np.float32(curve[0, k + 1])
        slope = np.float32(curve[1, k + 1] - curve[1, k]) / (end - start)
        for i in range(count):
            features[_LUMA_OUT, i] += slope * (min(max(features[_CURVE_IN, i], start), end) - start)


@inline_kernel
def _estimate_red_weight(features: Floats, offset: int, bin_count: int) -> float:
    """Estimate the weight of red in the proposal's luma, from how much each perturbation darkens the tone colors."""
    red = green_blue = new_red = new_green_blue = 0.0
    for i in range(offset, offset + bin_count):
        red += features[_LUMA_IN, i] - features[_LUMA_IN, i + bin_count]
        green_blue += features[_LUMA_IN, i] - features[_LUMA_IN, i + 2 * bin_count]
        new_red += features[_LUMA_OUT, i] - features[_LUMA_OUT, i + bin_count]
        new_green_blue += features[_LUMA_OUT, i] - features[_LUMA_OUT, i + 2 * bin_count]
    new_red = _LUMA[0] * max(new_red, 0.0) / max(red, 1e-9)
    new_green_blue = (1 - _LUMA[0]) * max(new_green_blue, 1e-9) / max(green_blue, 1e-9)
    return min(new_red / (new_red + new_green_blue), _MAX_RED_WEIGHT)


@inline_kernel
def _fit_tone_curve(
    features: Floats, offset: int, bin_count: int, black: float, highlight: float, curve: Floats
) -> int:
    """Fill `curve` with knots (x, y) from black through the tone colors to white. Return the number of segments."""
    gain = features[_LUMA_OUT, offset] / max(np.float64(features[_CURVE_IN, offset]), 1e-3)
    curve[0, 1], curve[1, 1], last = black, black * min(max(gain, 0.8), 1.0), 1
    for i in range(offset, offset + bin_count):
        knot = np.float64(features[_CURVE_IN, i])
        if curve[0, last] + 0.01 < knot < highlight - 0.01:
            low = curve[1, last] * (knot / curve[0, last]) ** _MIN_SLOPE
            high = min(highlight * (knot / highlight) ** _MIN_SLOPE, black + _MAX_SLOPE * (knot - black))
            last += 1
            curve[0, last], curve[1, last] = knot, min(max(np.float64(features[_LUMA_OUT, i]), low), high)
    curve[0, last + 1] = curve[1, last + 1] = highlight
    curve[0, last + 2] = curve[1, last + 2] = 1
    return last + 2


def _find_reference_hues(features: Floats, offset: int, bin_count: int) -> tuple[complex, complex]:
    """Return the stroma's hue and the hue beyond which blue is ink, as unit complex numbers."""
    real, imaginary = features[_CHROMA_IN : _CHROMA_IN + 2, offset : offset + bin_count].tolist()
    chromas = list(map(complex, real, imaginary, strict=True))
    stroma = sum(chromas[bin_count // 2 :], 1e-6j)  # the lighter half
    nuclear = [cmath.phase(chroma) + _NUCLEAR_HUE_MARGIN for chroma in chromas if chroma.imag > _MAX_TINT]
    return stroma / abs(stroma), cmath.rect(1, max([_MIN_INK_HUE, *nuclear]))


@kernel
def _compose_output(
    features: Floats,
    new_white: Color,
    black: float,
    highlight: float,
    h_and_e: bool,
    stroma: complex,
    ink_hue: complex,
    out: Floats,
) -> None:
    """Constrain each color's chroma, preserve ink, and write RGB to `out`."""
    min_chroma = _MIN_CHROMA * _smoothstep(_to_luma(*new_white), *_DIM_WHITE)
    for i in range(out.shape[1]):
        luma, new_luma = np.float64(features[_LUMA_IN, i]), np.float64(features[_LUMA_OUT, i])
        chroma = complex(np.float64(features[_CHROMA_IN, i]), features[_CHROMA_IN + 1, i])
        new_chroma = complex(np.float64(features[_CHROMA_OUT, i]), features[_CHROMA_OUT + 1, i])
        headroom, weight, tone_weight = _get_headroom(luma), 1.0, 1.0
        if h_and_e:
            blood = features[_BLOOD_SCORE, i]
            new_chroma = _constrain_chroma(
                chroma, new_chroma, headroom, _get_headroom(new_luma), min_chroma, blood, stroma
            )
            excess = max((chroma * ink_hue.conjugate()).imag, -(chroma * _ORANGE.conjugate()).imag)
            not_red_ink = 1 - features[_INK_SCORE, i]
            weight = not_red_ink * (1 - _smoothstep(excess, *_INK))
            tone_weight = not_red_ink * (1 - _smoothstep(excess, _INK[0], max(_INK[1], _INK_TONE * luma)))
        new_luma = luma + tone_weight * (new_luma - luma)
        # Black and the background keep their hue.
        weight *= _smoothstep(luma, 0.8 * black, 1.8 * black)
        weight *= _smoothstep(luma, (1 + highlight) / 2, 2 * highlight - 1)
        unchanged = chroma * (_get_headroom(new_luma) / headroom)
        new_chroma = unchanged + weight * (new_chroma - unchanged)
        out[0, i], out[1, i], out[2, i] = _from_luma_chroma(new_luma, new_chroma, new_white)


@inline_kernel
def _adapt_white_point(
    red: float, green: float, blue: float, white: Color, new_white: Color, black: float
) -> Color:
    """Change only a color's white point; the result is relative to `new_white`. Black and pure white are fixed."""
    weight = _smoothstep(_to_luma(red, green, blue), 0.8 * black, 2.2 * black)
    if max(max(white[0], white[1]), white[2]) < 0.965:  # otherwise pure white may be the background
        weight *= _smoothstep(min(min(red, green), blue), 1.0, 0.97)
    return (
        red * (weight / white[0] + (1 - weight) / new_white[0]),
        green * (weight / white[1] + (1 - weight) / new_white[1]),
        blue * (weight / white[2] + (1 - weight) / new_white[2]),
    )


@inline_kernel
def _constrain_chroma(
    chroma: complex,
    proposed: complex,
    headroom: float,
    new_headroom: float,
    min_chroma: float,
    blood: float,
    stroma: complex,
) -> complex:
    """Limit the hue rotation and the saturation gain, and keep hues within the H&E range."""
    magnitude = max(math.sqrt(chroma.real * chroma.real + chroma.imag * chroma.imag), 1e-6)
    hue = chroma * (1 / magnitude)
    change = proposed * hue.conjugate()
    neutral = magnitude * new_headroom / headroom  # the chroma that keeps its saturation
    low = max(
        max(min(_MIN_GAIN * neutral, _MIN_SATURATION * new_headroom), min(_MIN_GAIN * magnitude, min_chroma)),
        blood * _BLOOD_SATURATION * min(neutral, 2 * magnitude),
    )
    max_magnitude = min(_MAX_CHROMA_GAIN * magnitude, magnitude + _MAX_ADDED_CHROMA)
    high = max(min(_MAX_GAIN * neutral, max_magnitude), low)
    length = min(max(math.sqrt(change.real * change.real + change.imag * change.imag), low), high)
    # Pink stays pink, unless it is bluer than the source's stroma, as faded nuclei are.
    blueness = max(
        _smoothstep((hue * stroma.conjugate()).imag, *_STROMA_OFFSET),
        _smoothstep((hue * _MAUVE.conjugate()).imag, -0.1, 0.1),
    )
    limit = _MAUVE + blueness * (_BLUE_LIMIT - _MAUVE)
    max_rotation = _MAX_ROTATION + blood * (_BLOOD_ROTATION - _MAX_ROTATION)
    to_blue = min(_clip_rotation(limit * hue.conjugate()), max_rotation)
    to_red = _clip_rotation(hue * _RED_LIMIT.conjugate())
    rotation = min(max(change.imag / max(change.real, 0.3 * magnitude), -to_red), to_blue)
    bounded = hue * complex(1, rotation) * (length / math.sqrt(1 + rotation * rotation))
    tint = min(
        max(((proposed - bounded) * _PURPLE.conjugate()).real, 0.0),
        _MAX_TINT * (1 - blood) * (1 - _smoothstep(magnitude, *_GRAY_CHROMA)),
    )
    return bounded + tint * _PURPLE


@inline_kernel
def _clip_rotation(to_limit: complex) -> float:
    """Return the tangent of the angle `to_limit`, clipped to the range 0 to _MAX_ROTATION."""
    return (
        min(max(to_limit.imag, 0.0) / max(to_limit.real, 1e-3), _MAX_ROTATION) if to_limit.imag > 0 else 0.0
    )


@inline_kernel
def _get_headroom(luma: float) -> float:
    """Return the relative chroma available at `luma`, which is small near black and white."""
    return max(luma * (1 - luma), 0.0) + 0.02


@inline_kernel
def _to_luma(red: float, green: float, blue: float) -> float:
    return _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue


@inline_kernel
def _to_luma_chroma(red: float, green: float, blue: float) -> Color:
    """Return luma and the two components of chroma."""
    return _to_luma(red, green, blue), (2 * red - green - blue) / 6**0.5, (blue - green) / 2**0.5


@inline_kernel
def _from_luma_chroma(luma: float, chroma: complex, white: Color) -> Color:
    """Invert `_to_luma_chroma` under `white`. Chroma is reduced to keep each channel from 0 to 1."""
    red = chroma.real * 2 / 6**0.5
    green, blue = -red / 2 - chroma.imag / 2**0.5, -red / 2 + chroma.imag / 2**0.5
    gray = _to_luma(red, green, blue)
    red, green, blue = red - gray, green - gray, blue - gray
    scale = min(
        min(1.0, _get_gamut_scale(red, luma, white[0])),
        min(_get_gamut_scale(green, luma, white[1]), _get_gamut_scale(blue, luma, white[2])),
    )
    return (
        white[0] * (luma + scale * red),
        white[1] * (luma + scale * green),
        white[2] * (luma + scale * blue),
    )


@inline_kernel
def _get_gamut_scale(offset: float, luma: float, white: float) -> float:
    """Return the largest factor on a channel's `offset` from `luma` that keeps it between black and pure white."""
    headroom = 1 / white - luma if offset > 0 else luma
    return (max(headroom, 0.0) + 1e-6) / max(abs(offset), 1e-6)


@inline_kernel
def _smoothstep(value: float, start: float, end: float) -> float:
    """Rise smoothly from 0 at `start` to 1 at `end`."""
    position = min(max((value - start) / (end - start), 0.0), 1.0)
    return position * position * (3 - 2 * position)
