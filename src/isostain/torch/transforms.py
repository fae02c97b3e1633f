"""Stain normalization and stain augmentation transforms."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from isostain._shared.result import Result, capture_result
from isostain._shared.threads import map_in_threads
from isostain._shared.type_aliases import PathLike
from isostain.color.pixels import Floats, Pixels
from isostain.color.stains import TYPICAL_VECTORS, normalize_vectors
from isostain.errors import FallbackWarning, InputError
from isostain.io import Slide, is_slide, read_metadata_mpp
from isostain.maps.stain_map import PixelMap, StainMap, Status
from isostain.methods.base import Measurement
from isostain.normalization.normalizer import Normalizer
from isostain.tissue.sampling.batches import get_image_channel_axis
from isostain.tissue.sampling.overviews import estimate_white_point
from isostain.tissue.sampling.sources import SourceLike, Sources, get_source_name, list_sources
from isostain.torch.base import Mapper, RandomStainTransform, StainTransform
from isostain.torch.jitter import replace_stains
from isostain.torch.map_inversion import is_map, make_staining_reader
from isostain.torch.slide_maps import SlideMaps, find_saved_maps

_BLEND_STEPS = 8


class NormalizeStain(StainTransform):
    """Normalize each image to a reference staining.

    Parameters
    ----------
    normalizer : Normalizer, StainMap, dict or path, optional
        A `Normalizer` measures each image; the default uses the built-in reference. A `StainMap` is applied to
        every image. With a dict from slide names to maps or map files, or a directory of NAME.map.json files,
        each image uses the map of its slide.
    slide_key : str or callable
        The key of the slide name in a dict sample, or a function of the sample. `slide=` in a call overrides it.
    mpp : float, optional
        µm per pixel, for measuring.
    channel_axis : int, optional
        By default -3 for tensors and -1 for arrays.

    Raises
    ------
    InputError
        In a call, if an image's slide has no map, or the call is being exported.

    Examples
    --------
    >>> from isostain.phantom import phantom
    >>> tile = phantom().image
    >>> normalize = NormalizeStain({"case": Normalizer().mapping(tile)})
    >>> normalize({"image": tile, "slide": "scans/case.svs"})["image"].shape
    (512, 512, 3)
    """

    def __init__(
        self,
        normalizer: Normalizer | PixelMap | Mapping[str, PixelMap | PathLike] | PathLike | None = None,
        *,
        slide_key: str | Callable[[dict[str, Any]], Any] = "slide",
        mpp: float | None = None,
        channel_axis: int | None = None,
    ) -> None:
        super().__init__(channel_axis)
        self.slide_key, self.mpp = slide_key, mpp
        self.normalizer: Normalizer | PixelMap | SlideMaps
        if isinstance(normalizer, Mapping | str | os.PathLike):
            self.normalizer = SlideMaps(normalizer)
        elif isinstance(normalizer, PixelMap):
            self.normalizer = normalizer
        elif isinstance(normalizer, Normalizer | None):
            self.normalizer = normalizer or Normalizer()
            _ = self.normalizer.reference  # load it once, not in each loader worker
        else:
            raise InputError(
                f"expected a Normalizer or a StainMap, or a dict or directory of maps; got {type(normalizer).__name__}"
            )

    def get_slide(self, sample: dict[str, Any]) -> Any:
        if not isinstance(self.normalizer, SlideMaps):
            return None
        return self.slide_key(sample) if callable(self.slide_key) else sample.get(self.slide_key)

    def map_on_host(self, slide: Any, pixels: Pixels) -> Pixels:
        if isinstance(self.normalizer, Normalizer):
            return self.normalizer.transform(pixels, mpp=self.mpp, workers=torch.get_num_threads())
        return super().map_on_host(slide, pixels)

    def make_mappers(self, count: int, slide: Any) -> list[Mapper]:
        normalizer = self.normalizer
        if isinstance(normalizer, Normalizer):
            return [partial(_build_map_to_target, normalizer, normalizer.reference, self.mpp)] * count
        if isinstance(normalizer, PixelMap):
            return [partial(_get_fixed_map, normalizer)] * count
        if slide is None:
            raise InputError(
                f"maps are selected by slide: pass slide=, or a dict with the key {self.slide_key!r}"
            )
        # A loader collates numeric slide names to a tensor.
        slides = slide.tolist() if hasattr(slide, "tolist") else slide
        slides = slides if isinstance(slides, list | tuple) else [slides] * count
        if len(slides) != count:
            raise InputError(f"expected a slide for each of {count} images, got {len(slides)}")
        return [partial(_get_fixed_map, normalizer(name)) for name in slides]


class RandomStaining(RandomStainTransform):
    """Restain each image as a random blend of the stainings of two members of a cohort.

    Parameters
    ----------
    cohort : images, slides, maps or a directory
        Each is measured once, on construction; unmeasurable ones are skipped. A map (a `StainMap` or its .json
        file) represents its source slide. If a directory has NAME.map.json files, only those are used.
    normalizer : Normalizer, optional
        Supplies the method. Maps in `cohort` must have been made with its reference.
    p : float
        The probability that an image is changed.
    seed : int, optional
        By default, draws follow `torch.manual_seed`.
    mpp : float, optional
        µm per pixel of the images. Slides and TIFFs in `cohort` use their own metadata.
    channel_axis : int, optional
        By default -3 for tensors and -1 for arrays.

    Raises
    ------
    InputError
        If no member of the cohort can be measured.

    Examples
    --------
    >>> from isostain.phantom import LABORATORIES, phantom
    >>> augment = RandomStaining([phantom(staining=LABORATORIES[lab]).image for lab in ("blue", "red")])
    >>> augment(phantom().image).shape
    (512, 512, 3)
    """

    def __init__(
        self,
        cohort: Sources | Iterable[PixelMap],
        normalizer: Normalizer | None = None,
        *,
        p: float = 1.0,
        seed: int | None = None,
        mpp: float | None = None,
        channel_axis: int | None = None,
    ) -> None:
        super().__init__(p, seed, channel_axis)
        self.normalizer, self.mpp = normalizer or Normalizer(), mpp
        sources = list(_iter_cohort_sources(cohort))
        axis = -1 if channel_axis is None else get_image_channel_axis(cohort, channel_axis)
        get_staining_reader = cache(partial(make_staining_reader, self.normalizer))  # only maps need it

        def measure_source(source: Any) -> Result[Measurement[Any]]:
            if is_map(source):
                return capture_result(get_staining_reader(), source)
            default_axis = -3 if isinstance(source, torch.Tensor) else -1
            has_explicit_axis = channel_axis is not None and hasattr(source, "__array__")
            is_file = isinstance(source, str | os.PathLike)
            has_metadata_mpp = isinstance(source, Slide) or (
                is_file and (is_slide(source) or read_metadata_mpp(source))
            )
            return capture_result(
                self.normalizer.measure,
                source,
                mpp=None if has_metadata_mpp else mpp,
                channel_axis=axis if has_explicit_axis else default_axis,
                workers=1,
            )

        self.stainings: list[Measurement[Any]] = []
        for index, result in enumerate(map_in_threads(measure_source, sources, self.normalizer.workers)):
            if result.error is None:
                self.stainings.append(result.get_value())
            elif not Status.from_error(result.error).blank:
                warnings.warn(
                    f"{get_source_name(sources[index], index)} was left out: {result.error}",
                    FallbackWarning,
                    2,
                )
        if not self.stainings:
            raise InputError("cohort has no measurable H&E tissue; pass at least one H&E image, slide or map")

    def draw_mapper(self, rng: np.random.Generator) -> Mapper:
        first, second = (self.stainings[index] for index in rng.integers(len(self.stainings), size=2))
        first_weight = int(rng.integers(_BLEND_STEPS + 1))
        target = Measurement.average([first] * first_weight + [second] * (_BLEND_STEPS - first_weight))
        return partial(_build_map_to_target, self.normalizer, target, self.mpp)


class StainJitter(RandomStainTransform):
    """Vary the strength and the hue of each stain in each image. The background is unchanged.

    Parameters
    ----------
    strength : float
        From 0 to 3. A stain's concentration is multiplied by 1 / (1 + `strength`) to 1 + `strength`.
    hue : float
        From 0 to 0.3. The maximum shift of each component of a stain's unit optical density vector.
    p : float
        The probability that an image is changed.
    seed : int, optional
        By default, draws follow `torch.manual_seed`.
    channel_axis : int, optional
        By default -3 for tensors and -1 for arrays.

    Raises
    ------
    InputError
        If a value is out of range.

    Examples
    --------
    >>> from isostain.phantom import phantom
    >>> StainJitter(seed=0)(phantom((128, 128)).image).shape
    (128, 128, 3)
    """

    def __init__(
        self,
        strength: float = 0.4,
        hue: float = 0.07,
        *,
        p: float = 1.0,
        seed: int | None = None,
        channel_axis: int | None = None,
    ) -> None:
        super().__init__(p, seed, channel_axis)
        if not (0 <= strength <= 3 and 0 <= hue <= 0.3):
            raise InputError(f"strength must be from 0 to 3 and hue from 0 to 0.3, got {strength} and {hue}")
        self.strength, self.hue = strength, hue

    def draw_mapper(self, rng: np.random.Generator) -> Mapper:
        stain_vectors = (TYPICAL_VECTORS + rng.uniform(-self.hue, self.hue, (2, 3))).clip(0)
        gains = (1 + self.strength) ** rng.uniform(-1, 1, 2)
        return partial(_build_jitter_map, normalize_vectors(stain_vectors) * gains[:, None])


def _iter_cohort_sources(cohort: Any) -> Iterator[Any]:
    """Like `list_sources`, but prefer a directory's saved maps: the slides beside them are already normalized."""
    if isinstance(cohort, list | tuple | Iterator | ValuesView):
        for member in cohort:
            yield from _iter_cohort_sources(member)
    elif isinstance(cohort, str | os.PathLike) and (maps := find_saved_maps(cohort)):
        yield from maps.values()
    else:
        yield from list_sources(cohort)


def _get_fixed_map(mapping: PixelMap, image: SourceLike, pixels: Pixels | None) -> PixelMap:
    return mapping


def _build_map_to_target(
    normalizer: Normalizer,
    target: Measurement[Any],
    mpp: float | None,
    image: SourceLike,
    pixels: Pixels | None,
) -> PixelMap:
    measurement = capture_result(normalizer.measure, image, mpp=mpp, stain=target.stain, workers=1)
    return normalizer.method.build_map(measurement, target, pixels)


def _build_jitter_map(stain_vectors: Floats, image: SourceLike, pixels: Pixels | None) -> StainMap:
    white_point = capture_result(estimate_white_point, [image])
    if white_point.error is not None:
        return StainMap(status=Status.from_error(white_point.error))
    return StainMap.from_function(partial(replace_stains, stain_vectors, white_point.get_value()), pixels)
