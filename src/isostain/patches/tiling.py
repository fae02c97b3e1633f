"""Choose the patches of a slide: a grid on its tissue, or those of a coordinate file."""

from dataclasses import dataclass, field, replace
from math import isclose
from numbers import Integral
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from isostain.color.pixels import Mask
from isostain.errors import InputError
from isostain.io import Slide
from isostain.io.codecs.pixel_size import as_mpp
from isostain.io.files.regions import Regions
from isostain.patches.hdf5 import find_coords_file, read_coords
from isostain.patches.layout import MAX_PATCH_COUNT, SCALE_TOLERANCE, Coords, PatchLayout, choose_level
from isostain.tissue.detection import find_tissue
from isostain.tissue.exclusions import Exclusions, describe_exclusions

DEFAULT_PATCH_SIZE, DEFAULT_PATCH_MPP = 224, 0.5  # the training resolution of most pathology encoders
DEFAULT_MIN_TISSUE = 0.25  # keeps the edges of a needle biopsy
_MIN_SIZE, _MAX_SIZE = 16, 4096  # the maximum is HIPT's region size
_MIN_PATCH_MPP, _MAX_PATCH_MPP = 0.05, 100
_MAX_READ_SIZE = 8192  # pixels read for one patch: 200 MB on each thread
_MAX_UPSAMPLING = 2.1  # allows 10× slides for 20× patches; beyond that a patch is mostly interpolated
_MAX_PEN_FRACTION = 0.01  # of a patch; the coarse pen mask overshoots a mark by about this much
_MAX_FOLD_BLUR_FRACTION = 0.25  # of a patch, for the excluded folds and blur together
# Dust on a blank slide is often detected as tissue. In one patch, it is under both of these limits.
_MAX_DEBRIS_AREA_UM2, _MAX_DEBRIS_FRACTION = 250, 0.02
_MPP_TOLERANCE = 0.2  # relative; other tools treat 0.4 to 0.6 µm/px as 20×

Fractions = NDArray[np.float64]


@dataclass(frozen=True)
class Tiling:
    """How patches are selected. The fields are the parameters of `extract_patches`; None selects the default."""

    size: int | None = None
    patch_mpp: float | None = None
    overlap: int = 0
    min_tissue: float = DEFAULT_MIN_TISSUE
    coords: Path | None = None
    exclusions: Exclusions = field(default_factory=Exclusions)

    def __post_init__(self) -> None:
        """Validate the options once, instead of failing on every slide."""
        size = DEFAULT_PATCH_SIZE if self.size is None else self.size
        if not (isinstance(size, Integral) and _MIN_SIZE <= size <= _MAX_SIZE):
            raise InputError(f"size must be an integer from {_MIN_SIZE} to {_MAX_SIZE}, got {size!r}")
        if self.patch_mpp is not None and not _MIN_PATCH_MPP <= as_mpp(self.patch_mpp) <= _MAX_PATCH_MPP:
            raise InputError(
                f"patch_mpp must be from {_MIN_PATCH_MPP} to {_MAX_PATCH_MPP} µm per pixel, got {self.patch_mpp}"
            )
        if not (isinstance(self.overlap, Integral) and 0 <= int(self.overlap) < size):
            raise InputError(f"overlap must be from 0 to {size - 1} whole pixels, got {self.overlap!r}")
        if not 0 <= self.min_tissue <= 1:
            raise InputError(f"min_tissue must be a fraction from 0 to 1, got {self.min_tissue}")
        if self.coords is not None:
            if (self.overlap, self.min_tissue) != (0, DEFAULT_MIN_TISSUE):
                raise InputError(
                    "the coordinates in `coords` are used as they are: omit overlap and min_tissue"
                )
            if not self.coords.exists():
                raise InputError(f"cannot read coords: there is no {self.coords}")

    def make_layout(
        self, slide: Slide, regions: Regions | None = None, workers: int | None = None
    ) -> PatchLayout:
        """Select the patches of `slide`; with `regions`, only those whose centers lie in a region.

        Raises `InputError` if `min_tissue` or an artifact excludes every patch that has tissue.
        """
        mpp = slide.mpp
        if self.coords is None:
            return self._make_grid_layout(slide, mpp, regions, workers)
        layout = self._read_layout(slide, mpp, self.coords)
        return replace(layout, coords=layout.coords[_is_within(regions, slide, layout.coords, layout.extent)])

    def _make_grid_layout(
        self, slide: Slide, mpp: float | None, regions: Regions | None, workers: int | None
    ) -> PatchLayout:
        size, base_level = int(self.size or DEFAULT_PATCH_SIZE), slide.levels[0]
        layout = self._build_layout(
            slide, np.empty((0, 2), np.int64), self._compute_extent(slide, mpp, size), size, mpp
        )
        # The last patch of a row or column is the first one that reaches the edge.
        x, y = (
            np.arange(0, max(length - layout.extent, 0) + layout.step, layout.step)
            for length in (base_level.width, base_level.height)
        )
        if len(x) * len(y) > MAX_PATCH_COUNT:
            raise InputError(
                f"{slide.path} would have {len(x) * len(y):,} grid positions, and the limit is {MAX_PATCH_COUNT:,}: "
                "increase --size or --patch-mpp, or reduce --overlap"
            )
        tissue_mask = find_tissue(slide, workers=workers)

        def compute_patch_fractions(mask: Mask) -> Fractions:
            row_means = _compute_window_means(mask, y, layout.extent, base_level.height)
            return _compute_window_means(row_means.T, x, layout.extent, base_level.width)

        tissue, pen, folds, blur = (
            compute_patch_fractions(mask) if mask.any() else np.zeros((len(x), len(y)))
            for mask in (tissue_mask.mask, tissue_mask.pen, tissue_mask.folds, tissue_mask.blur)
        )
        patch_area_um2 = (size * (layout.mpp or DEFAULT_PATCH_MPP)) ** 2
        has_content = tissue + pen > min(_MAX_DEBRIS_AREA_UM2 / patch_area_um2, _MAX_DEBRIS_FRACTION)
        columns, rows = np.nonzero(has_content | ((tissue + pen).round(4) >= self.min_tissue))
        coords = np.column_stack([x[columns], y[rows]]) + slide.origin
        is_within = _is_within(regions, slide, coords, layout.extent)
        candidates = columns[is_within], rows[is_within]
        tissue, causes = self._classify_patches(
            *(fractions[candidates] for fractions in (tissue, pen, folds, blur))
        )
        is_clear, has_enough_tissue = ~np.any(list(causes.values()), axis=0), tissue >= self.min_tissue
        layout = replace(
            layout,
            coords=coords[is_within][is_clear & has_enough_tissue],
            excluded_counts={name: int((mask & has_enough_tissue).sum()) for name, mask in causes.items()},
        )
        if is_within.any() and not layout:
            raise InputError(
                f"{slide.path} is not blank, but gives no patch of size={size}: "
                + self._describe_empty_layout(tissue, is_clear, causes)
            )
        return replace(layout, coords=layout.coords[layout.compute_read_order(slide)])

    def _classify_patches(
        self, tissue: Fractions, pen: Fractions, folds: Fractions, blur: Fractions
    ) -> tuple[Fractions, dict[str, Mask]]:
        """Return the fractions to compare with `min_tissue`, and each artifact's disjoint mask of exclusions."""
        keep_pen, keep_folds, keep_blur = self.exclusions
        is_under_pen = (pen > _MAX_PEN_FRACTION) & (not keep_pen)
        folds, blur = folds * (not keep_folds), blur * (not keep_blur)
        # The second test excludes the sparse patches at the edge of a blurred section.
        affected = (folds + blur).round(4)
        is_degraded = ~is_under_pen & (
            (affected >= _MAX_FOLD_BLUR_FRACTION) | (affected > tissue.round(4) / 2)
        )
        causes = {
            "pen": is_under_pen,
            "fold": is_degraded & (folds > blur),
            "blur": is_degraded & (folds <= blur),
        }
        # Where pen excludes a patch, it counts as tissue too, so the excluded count is what `keep_pen` would add.
        return (tissue + pen * (is_under_pen | bool(keep_pen))).round(4), causes

    def _describe_empty_layout(self, tissue: Fractions, is_clear: Mask, causes: dict[str, Mask]) -> str:
        """Explain why all candidate patches were excluded, and give the remedies."""
        reasons = []
        if is_clear.any():
            reasons.append(
                f"the largest tissue fraction of a patch clear of artifacts is {tissue[is_clear].max():g}, below "
                f"min_tissue={self.min_tissue:g}, so lower --min-tissue or --size"
            )
        if not is_clear.all():
            counts = {name: int(mask.sum()) for name, mask in causes.items()}
            reasons.append(describe_exclusions(counts, f"of {len(tissue):,} candidate patches"))
        return "; ".join(reasons)

    def _read_layout(self, slide: Slide, mpp: float | None, coords_path: Path) -> PatchLayout:
        path = find_coords_file(coords_path, slide.path)
        coords, extent, stored_size = read_coords(path, slide)
        size = int(self.size or stored_size or DEFAULT_PATCH_SIZE)
        if size > _MAX_SIZE:
            raise InputError(
                f"{path} has patches of {size} pixels, and the limit is {_MAX_SIZE}: pass a smaller --size"
            )
        layout = self._build_layout(
            slide, coords, extent or self._compute_extent(slide, mpp, size), size, mpp
        )
        if (
            self.patch_mpp
            and layout.mpp
            and not isclose(layout.mpp, float(self.patch_mpp), rel_tol=_MPP_TOLERANCE)
        ):
            raise InputError(
                f"the patches of {path} have {layout.mpp:.3g} µm per pixel at a size of {size}, "
                f"not {self.patch_mpp}: omit --patch-mpp (in Python, patch_mpp=)"
            )
        return layout

    def _compute_extent(self, slide: Slide, mpp: float | None, size: int) -> int:
        """The patch size in level 0 pixels. A scale near an integer multiple of a level's downsample snaps to it."""
        if mpp is None:
            raise InputError(f"{slide.path} states no pixel size: pass it with --mpp (in Python, mpp=)")
        patch_mpp = float(self.patch_mpp or DEFAULT_PATCH_MPP)
        if mpp > _MAX_UPSAMPLING * patch_mpp:
            raise InputError(
                f"{slide.path} has {mpp:.3g} µm per pixel, which is too coarse for patch_mpp={patch_mpp:g}: "
                "increase --patch-mpp"
            )
        scale = patch_mpp / mpp
        downsample = slide.levels[choose_level(slide, scale)].downsample
        integer_scale = round(scale / downsample) * downsample
        return round(
            size * (integer_scale if isclose(integer_scale, scale, rel_tol=SCALE_TOLERANCE) else scale)
        )

    def _build_layout(
        self, slide: Slide, coords: Coords, extent: int, size: int, mpp: float | None
    ) -> PatchLayout:
        level = choose_level(slide, extent / size)
        level_size = round(extent / slide.levels[level].downsample)
        if level_size > _MAX_READ_SIZE:
            raise InputError(
                f"a patch would be {level_size:,} pixels wide in {slide.path}, and the limit is {_MAX_READ_SIZE:,}: "
                "reduce --size or --patch-mpp"
            )
        step = max(round(extent * (1 - self.overlap / size)), 1)
        return PatchLayout(coords, extent, size, step, level, level_size, mpp)


def _is_within(regions: Regions | None, slide: Slide, coords: Coords, extent: int) -> Mask:
    """(n,), whether `regions` contain the center of each patch without its padding. All true without regions."""
    if regions is None:
        return np.ones(len(coords), bool)
    origins, base_level = coords - slide.origin, slide.levels[0]
    starts, stops = (
        corners.clip(0, (base_level.width, base_level.height)) for corners in (origins, origins + extent)
    )
    return regions.contains(*((starts + stops) / 2).T) & (starts < stops).all(axis=1)


def _compute_window_means(
    values: Mask | NDArray[np.float64], starts: NDArray[np.int64], extent: int, length: int
) -> NDArray[np.float64]:
    """The mean of the rows of `values`, which span `length` pixels, over `extent` pixels from each of `starts`.

    Pixels beyond `length` count as 0.
    """
    cumulative_sums = np.cumsum(values, axis=0, dtype=np.float64)

    def integrate_to(pixels: NDArray[np.int64]) -> NDArray[np.float64]:
        positions = np.minimum(pixels, length) * (len(values) / length)
        rows = np.minimum(positions.astype(np.intp), len(values) - 1)
        return cumulative_sums[rows] - (rows + 1 - positions)[:, None] * values[rows]

    return (integrate_to(starts + extent) - integrate_to(starts)) * (length / len(values) / extent)
