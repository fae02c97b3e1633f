import numpy as np
import pytest
import tifffile
from scipy import ndimage

from isostain import StainMap
from isostain.maps.stain_map import PixelMap
from isostain.phantom import LABORATORIES, phantom


@pytest.fixture(scope="session")
def pixels():
    """Tissue with a corner of uniform background. Neither dimension is a multiple of the tile size or of 4."""
    tissue = phantom((600, 700), staining=LABORATORIES["blue"]).image
    image = np.pad(tissue, ((0, 501), (0, 631), (0, 0)), "reflect")
    image[750:, 700:] = LABORATORIES["blue"].white
    image.flags.writeable = False
    return image


@pytest.fixture(scope="session")
def slide_path(tmp_path_factory, pixels):
    """A lossless Aperio slide of `pixels`, with a patient name in its file name and metadata."""
    path = tmp_path_factory.mktemp("slide") / "Jane Doe.svs"
    description = "Aperio Image Library\r\n{}|AppMag = 20|Filename = Jane Doe|MPP = 0.4990"
    options = {"compression": "zlib", "compressionargs": {"level": 1}, "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        profile = b"Jane Doe's scanner"
        tiff.write(pixels, tile=(240, 240), description=description.format(""), iccprofile=profile, **options)
        tiff.write(pixels[::8, ::8], description=description.format("thumbnail"), **options)
        tiff.write(pixels[::4, ::4], tile=(240, 240), description=description.format("level"), **options)
        tiff.write(pixels[:99, :99], description=description.format("label 99x99"), subfiletype=1, **options)
    return path


@pytest.fixture(scope="session")
def stain_map():
    return StainMap.from_function(lambda rgb: rgb ** np.array([[1.3], [0.9], [1.1]]))


class NeighborhoodMap(PixelMap):
    """A spatial map that uses its full margin, and whose output reveals a misaligned origin."""

    margin, alignment = 21, 32

    def apply(self, pixels, workers=None):
        out = ndimage.minimum_filter(pixels, (43, 43, 1), mode="constant", cval=200) // 2 + pixels // 2
        out[::32], out[:, ::32] = 0, 0
        return out


@pytest.fixture(scope="session")
def spatial_map():
    return NeighborhoodMap()
