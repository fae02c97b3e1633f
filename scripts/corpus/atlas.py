"""Cut an overview and a seeded sample of regions from a Deep Zoom slide of the Pathology Atlas."""

import io
import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from clone import Clone
from PIL import Image

from isostain.network.training.corpus import Region

OVERVIEW_MPP, REGION_MPP = 4.0, 0.5
REGION_SIZE = 768
# Regions drawn in proportion to their stain, drawn uniformly, and drawn from the deepest level.
STAINED_COUNT, UNIFORM_COUNT, FULL_RESOLUTION_COUNT = 24, 8, 8
JPEG_OPTIONS = {"quality": 93, "subsampling": 0}


class DeepZoomSlide:
    def __init__(self, clone: Clone, name: str) -> None:
        root = ElementTree.fromstring(clone.read_file(f"{name}.dzi"))
        self.clone, self.name, self.suffix = clone, name, root.get("Format")
        self.tile_size, self.overlap = int(root.get("TileSize")), int(root.get("Overlap"))
        self.width, self.height = int(root[0].get("Width")), int(root[0].get("Height"))

    def read_mpp(self) -> float | None:
        """Return the µm per pixel that libvips recorded, if it did."""
        path = f"{self.name}_files/vips-properties.xml"
        properties = path in self.clone.object_ids and self.clone.read_file(path)
        value = properties and ElementTree.fromstring(properties).findtext(
            ".//{*}property[{*}name='xres']/{*}value"
        )
        return 1000 / float(value) if value and float(value) > 500 else None

    def read_region(self, downsample: int, x: int, y: int, width: int, height: int) -> Image.Image:
        """Read a box, given in pixels of the level with this `downsample`."""
        level = math.ceil(math.log2(max(self.width, self.height))) - downsample.bit_length() + 1
        size = self.tile_size
        indices = [
            (column, row)
            for row in range(y // size, (y + height - 1) // size + 1)
            for column in range(x // size, (x + width - 1) // size + 1)
        ]
        paths = [f"{self.name}_files/{level}/{column}_{row}.{self.suffix}" for column, row in indices]
        region = Image.new("RGB", (width, height))
        for (column, row), tile in zip(indices, self.clone.read_files(paths), strict=True):
            origin = max(column * size - self.overlap, 0) - x, max(row * size - self.overlap, 0) - y
            region.paste(Image.open(io.BytesIO(tile)), origin)
        return region


def cut_slide(slide: DeepZoomSlide, mpp: float, rng: np.random.Generator, directory: Path) -> list[Region]:
    """Write the overview and the regions to `directory`, and return a record of each image."""
    overview_downsample, region_downsample = (
        2 ** max(round(math.log2(target / mpp)), 0) for target in (OVERVIEW_MPP, REGION_MPP)
    )
    overview = slide.read_region(
        overview_downsample, 0, 0, slide.width // overview_downsample, slide.height // overview_downsample
    )
    overview.save(directory / "overview.jpg", **JPEG_OPTIONS)
    records = [Region("overview.jpg", overview_downsample, 0, 0)]

    # One candidate region for each pixel of this thumbnail.
    stride = REGION_SIZE * region_downsample
    row_count, column_count = slide.height // stride, slide.width // stride
    thumbnail = np.asarray(overview.reduce(stride // overview_downsample))[:row_count, :column_count]
    darkness = (np.percentile(thumbnail[..., 1], 90) - thumbnail[..., 1]).clip(0).ravel()
    weights = darkness.clip(0, 25) ** 2 + 1e-3  # the cap gives pale tissue the same chance as dark tissue
    draws = [
        (STAINED_COUNT, weights / weights.sum(), region_downsample),
        (UNIFORM_COUNT, None, region_downsample),
        (FULL_RESOLUTION_COUNT * (region_downsample > 1), weights / weights.sum(), 1),
    ]
    for count, probabilities, downsample in draws:
        for index in rng.choice(weights.size, min(count, weights.size), replace=False, p=probabilities):
            y, x = (stride * int(position) for position in divmod(index, column_count))
            path = f"{x}_{y}_{downsample}.jpg"
            if all(record.path != path for record in records):  # the draws may repeat a region
                region = slide.read_region(
                    downsample, x // downsample, y // downsample, REGION_SIZE, REGION_SIZE
                )
                region.save(directory / path, **JPEG_OPTIONS)
                records.append(Region(path, downsample, x, y))
    return records
