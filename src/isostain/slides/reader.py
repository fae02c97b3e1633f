"""A slide that is normalized as it is read, behind OpenSlide's interface."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import openslide
from PIL import Image

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io import open_slide
from isostain.io.codecs.bit_depth import default_bit_depth, get_default_bit_depth
from isostain.io.codecs.pixel_size import get_nominal_objective
from isostain.maps.stain_map import PixelMap
from isostain.normalization.normalizer import Normalizer
from isostain.slides.mapping import read_mapped_region, resolve_map


class NormalizedSlide(openslide.AbstractSlide):
    """A drop-in replacement for `openslide.OpenSlide` that normalizes regions on read, without writing a file.

    It is thread-safe, and can be forked or pickled into data loader workers, which reuse its measurement.

    Parameters
    ----------
    path : path
    normalizer : Normalizer or StainMap, optional
        By default, `Normalizer()`. It measures the slide once, on opening.
    mpp : float, optional
        µm per pixel. By default, the slide's own.
    force_mpp : bool
        Use `mpp` even if the file's metadata contradicts it, which is otherwise an error.

    Raises
    ------
    InputError
        If the slide is damaged or not supported.

    Examples
    --------
    >>> from isostain.io import write_image
    >>> from isostain.phantom import phantom
    >>> write_image("case.tif", phantom().image, mpp=0.5)
    >>> with NormalizedSlide("case.tif") as slide:
    ...     slide.read_region((128, 128), 0, (256, 256)).size
    (256, 256)
    """

    def __init__(
        self,
        path: PathLike,
        normalizer: Normalizer | PixelMap | None = None,
        *,
        mpp: float | None = None,
        force_mpp: bool = False,
    ) -> None:
        super().__init__()
        self._bit_depth = get_default_bit_depth()
        self._slide = open_slide(Path(path).absolute())
        try:
            self._slide = self._slide.with_mpp(mpp, force_mpp)
            self.mpp, self.mapping = self._slide.mpp, resolve_map(self._slide, normalizer, None)
            self.mapping.status.warn_if_fallback(str(self._slide.path))
        except BaseException:
            self.close()
            raise

    def read_region(self, location: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        """Read an opaque RGBA image of `size` pixels from `level`, with its top left at `location` in level 0.

        Coordinates are OpenSlide's. At reduced levels, `location` is rounded to the nearest stored pixel.
        """
        if not 0 <= level < self.level_count:
            raise InputError(f"{self._slide.path} has levels 0 to {self.level_count - 1}, got {level}")
        level_downsample = self.level_downsamples[level]
        x, y = (
            round((coordinate - origin) / level_downsample)
            for coordinate, origin in zip(location, self._slide.origin, strict=True)
        )
        return Image.fromarray(read_mapped_region(self._slide, self.mapping, level, x, y, *size)).convert(
            "RGBA"
        )

    @property
    def level_count(self) -> int:
        return len(self._slide.levels)

    @property
    def level_dimensions(self) -> tuple[tuple[int, int], ...]:
        return self._slide.canvas

    @property
    def level_downsamples(self) -> tuple[float, ...]:
        return tuple(level.downsample for level in self._slide.levels)

    def get_best_level_for_downsample(self, downsample: float) -> int:
        return max((i for i, factor in enumerate(self.level_downsamples) if factor <= downsample), default=0)

    @property
    def properties(self) -> Mapping[str, str]:
        """The pixel size and the scanned area. Vendor metadata is omitted, since it may identify a patient."""
        base_level, (x, y) = self._slide.levels[0], self._slide.origin
        values: dict[str, float] = {"bounds-x": x, "bounds-y": y}
        values |= {"bounds-width": base_level.width, "bounds-height": base_level.height}
        if self.mpp:
            values |= {
                "mpp-x": self.mpp,
                "mpp-y": self.mpp,
                "objective-power": get_nominal_objective(self.mpp),
            }
        return {f"openslide.{name}": str(value) for name, value in values.items()}

    @property
    def associated_images(self) -> Mapping[str, Image.Image]:
        return {}

    @classmethod
    def detect_format(cls, filename: Any) -> str | None:
        return openslide.OpenSlide.detect_format(filename)

    def set_cache(self, cache: openslide.OpenSlideCache) -> None:
        """Do nothing. This reader has its own tile cache; the method exists for OpenSlide compatibility."""

    def close(self) -> None:
        self._slide.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_slide, (type(self), self._slide.path, self.mapping, self.mpp, self._bit_depth)


def _reopen_slide(
    cls: type[NormalizedSlide], path: Path, mapping: PixelMap, mpp: float | None, bit_depth: int | None
) -> NormalizedSlide:
    with default_bit_depth(bit_depth):
        return cls(path, mapping, mpp=mpp, force_mpp=True)
