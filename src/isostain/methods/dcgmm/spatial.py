"""DCGMM as published: each class has its own color map, and the network's probabilities blend them per pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar, NamedTuple

import msgspec
import numpy as np

from isostain._shared.kernels import kernel
from isostain._shared.threads import map_in_threads
from isostain.color.gaussians import Mixture, compute_chroma_deficit, compute_transport
from isostain.color.hsd import from_log_hsd, to_log_hsd
from isostain.color.lut import ColorFunction, Lut, NodeIndices, apply_lut, build_lut
from isostain.color.pixels import Floats, Pixels, get_full_scale, to_uint8
from isostain.maps.stain_map import PixelMap
from isostain.methods.base import Measurement, Method, adapt_to_transmittance
from isostain.methods.dcgmm.model import ALIGNMENT, MARGIN, Model, Standardization, load_shipped_model
from isostain.tissue.classes import Stain
from isostain.tissue.sampling import Sample, SamplingGrid

_MAX_GAIN = 2.0
_TILE_SIZE = 256


class Profile(NamedTuple):
    shares: Floats
    means: Floats
    covariances: Floats
    exposure: Floats  #: the mean and deviation that standardize the network's input


@dataclass(frozen=True)
class ClassFunctions:
    """A function of optical density for each class of `mixture`.

    A call has no spatial context, so it blends them by the mixture's posterior. `SpatialMap` uses the network instead.
    """

    mixture: Mixture
    functions: list[ColorFunction]

    def __call__(self, density: Floats) -> Floats:
        posterior = self.mixture.compute_posterior(to_log_hsd(density))
        mapped = np.array([function(density) for function in self.functions])
        return (posterior[:, None] * mapped).sum(axis=0, dtype=np.float32)


class DcgmmSpatial(Method[Profile], frozen=True, kw_only=True):
    profile_type = Profile
    grid: ClassVar[SamplingGrid] = SamplingGrid(step=2, count=64, min_samples=128**2)

    model: Model = msgspec.field(default_factory=load_shipped_model)

    @property
    def accepted_stains(self) -> tuple[Stain, ...]:
        return (self.model.stain,)

    def measure(self, sample: Sample) -> Profile:
        standardization = Standardization.from_density(sample.density, sample.white)
        probabilities = self.model.predict_probabilities(
            sample.patches, standardization, np.flatnonzero(sample.tissue)
        )
        return Profile(
            *Mixture.from_responsibilities(to_log_hsd(sample.density), probabilities),
            np.array(standardization[1:]),
        )

    def match(self, source: Profile, target: Profile) -> ClassFunctions:
        gains = compute_transport(source.covariances, target.covariances, _MAX_GAIN)
        means = target.means.copy()
        means[0] -= compute_chroma_deficit(source.means, target.means)
        functions = list(map(_make_class_function, gains, source.means, means, strict=True))
        return ClassFunctions(Mixture(source.shares, source.means, source.covariances), functions)

    def tabulate_matches(
        self,
        sources: Sequence[Measurement[Profile]],
        target: Measurement[Profile],
        nodes: Sequence[NodeIndices],
    ) -> list[SpatialMap]:
        """Tabulate each class's function separately, for the network to blend."""
        maps = []
        for source, indices in zip(sources, nodes, strict=True):
            functions = map(adapt_to_transmittance, self.match(source.profile, target.profile).functions)
            luts = [
                build_lut(self.make_color_function(function, source, target), indices, self.lut_size)
                for function in functions
            ]
            maps.append(SpatialMap(self.model, Standardization(source.white, *source.profile.exposure), luts))
        return maps


def _make_class_function(gain: Floats, mean: Floats, target_mean: Floats) -> ColorFunction:
    gain, shift = gain.astype(np.float32), (target_mean - gain @ mean).astype(np.float32)[:, None]
    return lambda density: from_log_hsd(gain @ to_log_hsd(density) + shift)


@dataclass(eq=False, repr=False)
class SpatialMap(PixelMap):
    """A LUT for each class, blended by the probabilities that the network predicts from each pixel's neighborhood."""

    model: Model
    standardization: Standardization
    luts: list[Lut]

    margin = MARGIN
    alignment = ALIGNMENT

    def apply(self, pixels: Pixels, workers: int | None = None) -> Pixels:
        out = np.empty(pixels.shape, pixels.dtype)

        def blend_tile(origin: tuple[tuple[int, ...], int, int]) -> None:
            index, top, left = origin
            top_margin, left_margin = min(top, MARGIN), min(left, MARGIN)
            context = pixels[index][
                top - top_margin : top + _TILE_SIZE + MARGIN, left - left_margin : left + _TILE_SIZE + MARGIN
            ]
            inner = np.s_[top_margin : top_margin + _TILE_SIZE, left_margin : left_margin + _TILE_SIZE]
            probabilities = self.model.predict_probabilities(to_uint8(context)[None], self.standardization)[
                :, 0, *inner
            ]
            out[index][top : top + _TILE_SIZE, left : left + _TILE_SIZE] = self._blend_luts(
                context[inner], probabilities
            )

        *batch, height, width, _ = pixels.shape
        origins = list(product(np.ndindex(*batch), range(0, height, _TILE_SIZE), range(0, width, _TILE_SIZE)))
        map_in_threads(blend_tile, origins, workers)
        return out

    def _blend_luts(self, tile: Pixels, probabilities: Floats) -> Floats:
        tile = np.ascontiguousarray(tile)
        mapped = np.empty((len(self.luts), *tile.shape), np.float32)
        for lut, out in zip(self.luts, mapped, strict=True):
            apply_lut(lut, tile, out)
        blended = _sum_weighted(
            mapped, np.ascontiguousarray(probabilities), np.float32(get_full_scale(tile.dtype))
        )
        if tile.dtype.kind != "f":
            np.rint(blended, out=blended)
        blended[..., 3:] = tile[..., 3:]
        return blended


@kernel
def _sum_weighted(mapped: Floats, probabilities: Floats, full_scale: np.float32) -> Floats:
    out = np.zeros(mapped.shape[1:], np.float32)
    for y, x in np.ndindex(out.shape[:2]):
        for channel in range(3):
            total = np.float32(0)
            for k in range(len(probabilities)):
                total += probabilities[k, y, x] * mapped[k, y, x, channel]
            out[y, x, channel] = min(total, np.float32(1)) * full_scale
    return out
