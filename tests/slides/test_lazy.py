import dask.array as da
import numpy as np
import pytest
import tifffile
from scipy import ndimage

from isostain import Normalizer
from isostain.errors import InputError
from isostain.maps.stain_map import PixelMap
from isostain.phantom import LABORATORIES, phantom
from isostain.slides.lazy import lazy_slide, map_lazily


class SmallMarginMap(PixelMap):
    """A spatial map that depends on a pixel's neighbors, and on its position modulo 4."""

    margin, alignment = 6, 4

    def apply(self, pixels, workers=None):
        out = ndimage.maximum_filter(pixels, (13, 13, 1))
        out[::4, ::4] = 0
        return out


@pytest.fixture(scope="module")
def image():
    return phantom((384, 384), staining=LABORATORIES["blue"]).image


@pytest.mark.parametrize("is_spatial", [False, True])
def test_chunked_result_equals_whole_image_result(is_spatial, image, tmp_path):
    path, description = tmp_path / "case.svs", "Aperio Image Library\n384x384|MPP = 0.5"
    tifffile.imwrite(path, image, tile=(128, 128), description=description, metadata=None)
    mapping = SmallMarginMap() if is_spatial else Normalizer().mapping(path)
    expected = mapping(image)
    for chunks in ((127, 190, 1), (384, 50, 3)):
        np.testing.assert_array_equal(map_lazily(da.from_array(image, chunks), mapping).compute(), expected)
    lazy_array = lazy_slide(path, mapping if is_spatial else None, block=150)
    np.testing.assert_array_equal(lazy_array.compute(), expected)


def test_map_lazily_rejects_normalizer(image):
    with pytest.raises(InputError, match="share one measurement"):
        map_lazily(da.from_array(image), Normalizer())
