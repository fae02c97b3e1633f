"""Read annotated regions from GeoJSON, as QuPath exports it."""

import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from shapely.errors import ShapelyError

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io.files.sidecars import find_sidecar

_MAX_FILE_BYTES = 256 * 2**20  # uncompressed; thousands of brush annotations take tens of MB
_SUFFIXES = (".geojson", ".geojson.gz", ".json")
# QuPath's `objectType` values for detections. Version 0.2 wrote the long forms in `id`.
_DETECTION_TYPES = {"detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject"}
_TIE_BREAK_OFFSET = (1e-6, 1e-7)  # pixels; assigns a point on a shared border to exactly one region


class Region(NamedTuple):
    """One annotation."""

    shape: shapely.Geometry  #: polygons with their holes, in full-resolution pixels
    name: str = ""
    classification: str = ""

    def contains(self, x: ArrayLike, y: ArrayLike) -> NDArray[np.bool_]:
        """Return whether each point lies inside. Left and top edges are inside; right and bottom ones are not."""
        return shapely.contains_xy(
            self.shape, np.add(x, _TIE_BREAK_OFFSET[0]), np.add(y, _TIE_BREAK_OFFSET[1])
        )


class Regions(tuple[Region, ...]):
    """Regions of one image, which may overlap. (0, 0) is the corner of its first pixel, as in QuPath.

    Not thread-safe: Shapely builds a geometry's index on its first query.

    Examples
    --------
    >>> import shapely
    >>> regions = Regions([Region(shapely.box(0, 0, 200, 100), classification="Tumor")])
    >>> regions.contains([50, 250], [50, 50])
    array([ True, False])
    >>> regions.mask((2, 3), downsample=100).astype(int)
    array([[1, 1, 0],
           [0, 0, 0]])
    """

    @cached_property
    def union(self) -> Region:
        """The union of all regions."""
        return Region(shapely.union_all([region.shape for region in self]))

    def contains(self, x: ArrayLike, y: ArrayLike) -> NDArray[np.bool_]:
        """Return whether each point, in full-resolution pixels, lies in any region."""
        return self.union.contains(x, y)

    def mask(self, shape: tuple[int, int], downsample: float = 1) -> NDArray[np.bool_]:
        """Return a mask of `shape` (rows, columns) that is true where a pixel's center lies in a region.

        Each mask pixel spans `downsample` full-resolution pixels.
        """
        mask = np.zeros(shape, bool)
        y, x = ((np.arange(length) + 0.5) * downsample for length in shape)
        for region in self:
            left, top, right, bottom = np.add(region.shape.bounds, (-1, -1, 1, 1))
            rows, columns = slice(*y.searchsorted([top, bottom])), slice(*x.searchsorted([left, right]))
            mask[rows, columns] |= region.contains(x[columns], y[rows, None])
        return mask

    def make_thumbnail_mask(self, width: int, height: int, max_size: int = 2048) -> NDArray[np.bool_]:
        """Return the mask of a `width` × `height` image, downsampled to at most `max_size` pixels per dimension."""
        downsample = max(max(width, height) / max_size, 1)
        return self.mask(
            (ceil(height / downsample - 0.5) or 1, ceil(width / downsample - 0.5) or 1), downsample
        )


RegionsLike = Regions | PathLike


def resolve_regions(regions: RegionsLike, width: int, height: int) -> Regions:
    """Return `regions`, read from a file if it is a path, clipped to an image of `width` × `height`.

    Raises `InputError` if a region lies entirely outside, which means that it was drawn on another image.
    """
    input_regions = regions if isinstance(regions, Regions) else read_regions(regions)
    image_box, clipped = shapely.box(0, 0, width, height), []
    for number, region in enumerate(input_regions, 1):
        if (shape := _extract_polygons(region.shape.intersection(image_box))).is_empty:
            source = "" if isinstance(regions, Regions) else f" of {regions}"
            left, top, *_ = region.shape.bounds
            raise InputError(
                f"region {number}{source} starts at ({left:g}, {top:g}) and lies outside the image of {width} × "
                f"{height} pixels: was it drawn on another image, or exported in other units?"
            )
        clipped.append(region._replace(shape=shape))
    return Regions(clipped)


def read_regions(path: PathLike) -> Regions:
    """Read the annotations in a `.geojson` or `.geojson.gz` file.

    Parameters
    ----------
    path : path
        A feature collection, a list of features, one feature or one geometry, in full-resolution pixels.

    Returns
    -------
    Regions
        One for each object that has an area, in the file's order. Points, lines, detections and missing TMA
        cores are skipped. A self-intersecting outline keeps the whole area that it encloses.

    Raises
    ------
    InputError
        If the file cannot be read, is not GeoJSON, or contains no polygon.
    """
    try:
        with (gzip.open if str(path).lower().endswith(".gz") else open)(path, "rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if len(text) > _MAX_FILE_BYTES:
        raise InputError(
            f"{path} exceeds {_MAX_FILE_BYTES >> 20} MB: export the annotations without detections"
        )
    try:
        regions = [region for region in _iter_regions(json.loads(text)) if not region.shape.is_empty]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, ShapelyError) as error:
        raise InputError(f"{path} is not GeoJSON as QuPath exports it: {error}") from error
    if not regions:
        raise InputError(
            f"{path} contains no annotation with an area; points, lines and detections do not count"
        )
    return Regions(regions)


def find_regions_file(regions: PathLike, source: PathLike) -> Path:
    """Return `regions` if it is a file; if it is a directory, the file in it for the image `source`."""
    return find_sidecar(regions, source, _SUFFIXES, "regions")


def _iter_regions(item: Any) -> Iterator[Region]:
    item_type = "list" if isinstance(item, list) else str(item.get("type")).lower()
    if item_type in ("list", "featurecollection"):
        for member in item if item_type == "list" else item["features"]:
            yield from _iter_regions(member)
    elif item_type != "feature":
        yield Region(_parse_geometry(item))
    else:
        properties = item.get("properties") or {}
        object_type = properties.get("objectType") or properties.get("object_type") or item.get("id")
        if item.get("geometry") and object_type not in _DETECTION_TYPES and not properties.get("isMissing"):
            name, classification = properties.get("name") or "", properties.get("classification") or ""
            yield Region(_parse_geometry(item["geometry"]), str(name), _parse_class_name(classification))
        yield from _iter_regions(properties.get("childObjects") or [])


def _parse_class_name(classification: Any) -> str:
    """Return the class name. QuPath lists the parts of a derived class, such as "Tumor: Positive", under `names`."""
    if not isinstance(classification, dict):
        return str(classification)
    parts: Sequence[str] = classification.get("names") or [classification.get("name") or ""]
    return ": ".join(parts)


def _parse_geometry(geometry: dict[str, Any]) -> shapely.Geometry:
    if not isinstance(geometry.get("type"), str):
        raise ValueError("an object has no type")
    with np.errstate(invalid="ignore"):
        shape = shapely.force_2d(shapely.geometry.shape(geometry))
    if not np.isfinite(shapely.get_coordinates(shape)).all():
        raise ValueError("a coordinate is not a number")
    return _extract_polygons(shapely.make_valid(shape, method="structure"))


def _extract_polygons(shape: shapely.Geometry) -> shapely.Geometry:
    """Return the union of the polygons in `shape`, dropping points and lines."""
    return shapely.union_all([part for part in shapely.get_parts(shape) if part.area > 0])
