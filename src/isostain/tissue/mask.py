"""The tissue of an image or a slide, as a mask, an area and polygons."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import contourpy
import msgspec
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from isostain.color.pixels import Bytes, Floats, Mask
from isostain.errors import OutputError
from isostain.io import atomic_output, check_outputs
from isostain.io.slides.opening import iter_input_files
from isostain.tissue.classes import BLUR, FOLD, PEN, TISSUE
from isostain.tissue.preview import CLASS_COLORS, write_preview

MASK_SUFFIXES = (".geojson", ".png")


@dataclass(frozen=True, eq=False)
class TissueMask:
    """The result of `find_tissue`, on a coarse grid that spans the whole source.

    Attributes
    ----------
    kinds : (h, w) ndarray of uint8
        The pixel classes: 0 for background, 1 tissue, 2 a fold, 3 pen or ink, 4 a border, margin or caption,
        and 5 out-of-focus tissue.
    shape : (int, int)
        The source's height and width, in full-resolution pixels.
    mpp : float or None
        µm per full-resolution pixel, if it is known.
    white : (3,) ndarray
        The white point, from 0 to 255.
    stain : str or None
        The most probable stain class, such as "H&E", "DAB" or "swapped". None if there is no tissue.
    focus_checked : bool
        False if the pixel size is unknown, or too coarse to show blur. No tissue is then classified as blur.

    Examples
    --------
    >>> from isostain import find_tissue
    >>> from isostain.phantom import phantom
    >>> tissue = find_tissue(phantom((400, 400)).image, mpp=0.5)
    >>> tissue.upsample_classes().shape, tissue.pen_area_mm2
    ((400, 400), 0.0)
    """

    kinds: Bytes = field(repr=False)
    shape: tuple[int, int]
    mpp: float | None
    white: Floats = field(repr=False)
    stain: str | None
    _thumbnail: Bytes = field(repr=False)
    focus_checked: bool = False
    _inputs: tuple[Path, ...] = field(default=(), repr=False)
    _orientation: int = field(default=1, repr=False)

    def match_aspect_ratio(self) -> Self:
        """Resample to the source's aspect ratio, as `mask=` requires. An overview's dimensions are rounded."""
        scale = max(self.kinds.shape) / max(self.shape)
        grid_shape = (max(round(scale * source_size), 1) for source_size in self.shape)
        rows, columns = (
            (2 * np.arange(new_size) + 1) * old_size // (2 * new_size)
            for new_size, old_size in zip(grid_shape, self.kinds.shape, strict=True)
        )
        indices = np.ix_(rows, columns)
        return replace(self, kinds=self.kinds[indices], _thumbnail=self._thumbnail[indices])

    @cached_property
    def mask(self) -> Mask:
        """(h, w), true on tissue without pen, including folds and blur. It can be passed directly as `mask=`."""
        return (self.kinds == TISSUE) | self.folds | self.blur

    @cached_property
    def folds(self) -> Mask:
        """(h, w), true on folded tissue."""
        return self.kinds == FOLD

    @cached_property
    def blur(self) -> Mask:
        """(h, w), true on out-of-focus tissue that is not folded."""
        return self.kinds == BLUR

    @cached_property
    def pen(self) -> Mask:
        """(h, w), true under pen and ink."""
        return self.kinds == PEN

    @property
    def area_mm2(self) -> float | None:
        """The area of `mask`, or None if the pixel size is unknown."""
        return self._compute_area_mm2(self.mask)

    @property
    def pen_area_mm2(self) -> float | None:
        """The area of `pen`, on tissue or on background, or None if the pixel size is unknown."""
        return self._compute_area_mm2(self.pen)

    @property
    def fold_area_mm2(self) -> float | None:
        """The area of `folds`, which is part of `area_mm2`, or None if the pixel size is unknown."""
        return self._compute_area_mm2(self.folds)

    @property
    def blur_area_mm2(self) -> float | None:
        """The area of `blur`, which is part of `area_mm2`, or None if the pixel size is unknown."""
        return self._compute_area_mm2(self.blur)

    def kinds_at(self, x: ArrayLike, y: ArrayLike) -> Bytes:
        """Return the `kinds` at full-resolution pixels `x` and `y`, which are broadcast together."""
        rows, columns = (
            (np.asarray(coordinates) * (grid_size / source_size)).astype(np.intp).clip(0, grid_size - 1)
            for coordinates, grid_size, source_size in zip((y, x), self.kinds.shape, self.shape, strict=True)
        )
        return self.kinds[rows, columns]

    def upsample_classes(self) -> Bytes:
        """Return the `kinds` at full resolution, as an array of `shape`. For a slide, use `kinds_at`."""
        return np.asarray(Image.fromarray(self.kinds).resize(self.shape[::-1], Image.Resampling.NEAREST))

    def geojson(self) -> dict[str, Any]:
        """Return annotations for QuPath, in full-resolution pixels. Fold and Blur lie within Tissue; Pen does not."""
        annotations = [
            ("Tissue", TISSUE, self.mask),
            ("Pen", PEN, self.pen),
            ("Fold", FOLD, self.folds),
            ("Blur", BLUR, self.blur),
        ]
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": rings},
                "properties": {
                    "objectType": "annotation",
                    "classification": {"name": name, "color": CLASS_COLORS[pixel_class]},
                },
            }
            for name, pixel_class, mask in annotations
            for rings in self._trace_polygons(mask)
        ]
        return {"type": "FeatureCollection", "features": features}

    def overlay(self) -> Bytes:
        """Render (h, 2 w, 3): the source beside its classes. Tissue is pink, folds orange, pen green and blur blue."""
        palette = np.array(list(CLASS_COLORS.values()), np.uint8)
        return np.hstack([self._thumbnail, palette[self.kinds]])

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `geojson()` to a `.geojson` file, or `overlay()` to a `.png` file, above a legend and a scale bar.

        Raises `OutputError` for another suffix, if the file exists and `overwrite` is false, or if it is the source.
        """
        path = Path(path)
        if path.suffix.lower() not in MASK_SUFFIXES:
            raise OutputError(f"cannot write {path}: a tissue mask is saved as {' or '.join(MASK_SUFFIXES)}")
        check_outputs([path], overwrite=overwrite, inputs=iter_input_files(self._inputs))
        if path.suffix.lower() == ".png":
            grid_mpp = self.mpp and self.mpp * max(self.shape) / max(self.kinds.shape)
            write_preview(path, self.overlay(), grid_mpp, self._orientation)
            return
        with atomic_output(path) as temporary_path:
            temporary_path.write_bytes(msgspec.json.encode(self.geojson()))

    def _compute_area_mm2(self, mask: Mask) -> float | None:
        return self.mpp and float(mask.mean()) * self.shape[0] * self.shape[1] * self.mpp**2 / 1e6

    def _trace_polygons(self, mask: Mask) -> list[list[list[list[float]]]]:
        """Trace each connected component as its outer ring and then its holes, through pixel edge midpoints."""
        contours = contourpy.contour_generator(z=np.pad(mask, 1).astype(np.float32), fill_type="OuterOffset")
        scale = np.divide(self.shape, self.kinds.shape)[::-1]
        return [
            [((ring - 0.5) * scale).round(1).tolist() for ring in np.split(np.asarray(points), offsets[1:-1])]
            for points, offsets in zip(*contours.filled(0.5, 2), strict=True)
        ]
