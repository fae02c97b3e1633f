"""The depth of 16-bit samples comes from metadata or the caller."""

import pickle
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
import tifffile

from isostain import NormalizedSlide, StainMap
from isostain.color.pixels import to_uint8
from isostain.errors import InputError
from isostain.io import default_bit_depth, open_slide, read_image, write_image
from isostain.io.codecs.bit_depth import get_default_bit_depth
from isostain.phantom import phantom
from isostain.slides.lazy import lazy_slide

RGB = phantom((128, 128)).image.copy()
RGB[0, 0] = 255
both_readers = pytest.mark.parametrize("read", [read_image, open_slide])


def scale_samples(max_sample):
    return np.rint(RGB * (max_sample / 255)).astype(np.uint16)


def write_png(path, pixels, sbit):
    data, chunk = bytes(imagecodecs.png_encode(pixels)), b"sBIT" + bytes([sbit] * 3)
    path.write_bytes(data[:33] + (3).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + data[33:])


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize("max_sample", [0, 17_039, 18_349, 65_535])
def test_samples_that_fit_only_16_bits_are_not_scaled(tmp_path, name, max_sample):
    imagecodecs.imwrite(tmp_path / name, scale_samples(max_sample))
    np.testing.assert_array_equal(read_image(tmp_path / name), scale_samples(max_sample))


@both_readers
@pytest.mark.parametrize("max_sample", [100, 4095, 16_383])
@pytest.mark.parametrize(
    "options",
    [{}, {"extratags": [(281, "H", 3, (65535,) * 3)]}, {"ome": True, "metadata": {"SignificantBits": 16}}],
)
def test_ambiguous_bit_depth_is_rejected(tmp_path, read, max_sample, options):
    tifffile.imwrite(tmp_path / "a.tif", scale_samples(max_sample), **options)
    with pytest.raises(InputError, match=rf"a\.tif has an ambiguous.*{max_sample}.*--bit-depth.*bit_depth="):
        read(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_bit_depth_argument_is_applied_and_validated(tmp_path, name):
    imagecodecs.imwrite(path := tmp_path / name, scale_samples(4095))
    np.testing.assert_array_equal(to_uint8(read_image(path, bit_depth=12)), RGB)
    np.testing.assert_array_equal(read_image(path, bit_depth=16), scale_samples(4095))
    with open_slide(path, bit_depth=12) as slide:
        np.testing.assert_array_equal(slide.read(0, 0, 0, 128, 128), RGB)
    for read in (read_image, open_slide):
        with pytest.raises(InputError, match="4095, which does not fit a bit depth of 10"):
            read(path, bit_depth=10)
        with pytest.raises(InputError, match="from 8 to 16, got 24"):
            read(path, bit_depth=24)


def test_png_sbit_chunk_sets_bit_depth(tmp_path):
    write_png(path := tmp_path / "a.png", scale_samples(4095), sbit=12)
    np.testing.assert_array_equal(to_uint8(read_image(path)), RGB)
    conforming = scale_samples(600) << 4  # dark, and scaled as the PNG specification requires
    write_png(path, conforming, sbit=12)
    np.testing.assert_array_equal(read_image(path), conforming)
    write_png(path, scale_samples(4095), sbit=16)
    with pytest.raises(InputError, match="ambiguous"):
        read_image(path)


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("default", [None, 12])
def test_dark_uint16_output_round_trips_unscaled(tmp_path, name, normalized, default):
    write_image(tmp_path / name, scale_samples(4000), normalized=normalized)
    with default_bit_depth(default):
        np.testing.assert_array_equal(read_image(tmp_path / name), scale_samples(4000))


def test_missing_tiles_are_excluded_from_bit_depth_detection(tmp_path):
    options = {"shape": (16, 32, 3), "dtype": "u2", "tile": (16, 16), "compression": "zlib"}
    tifffile.imwrite(tmp_path / "a.tif", iter([np.full((16, 16, 3), 4095, np.uint16), None]), **options)
    with pytest.raises(InputError, match="ambiguous"):
        read_image(tmp_path / "a.tif")
    assert read_image(tmp_path / "a.tif", bit_depth=12).min() == 65535


def test_default_bit_depth_applies_to_threads_and_is_restored_on_exit():
    with ThreadPoolExecutor(1) as pool:
        with default_bit_depth(12):
            with default_bit_depth(10):
                assert pool.submit(get_default_bit_depth).result() == 10
            assert pool.submit(get_default_bit_depth).result() == 12
        assert pool.submit(get_default_bit_depth).result() is get_default_bit_depth() is None


def test_pickled_and_lazy_slides_keep_default_bit_depth(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", scale_samples(4095))
    with default_bit_depth(12), NormalizedSlide(path, StainMap()) as slide:
        pickled = pickle.dumps(slide)
    with pickle.loads(pickled) as slide:
        np.testing.assert_array_equal(slide.read_region((0, 0), 0, (128, 128)).convert("RGB"), RGB)
    with default_bit_depth(12):
        array = lazy_slide(path, StainMap())
    np.testing.assert_array_equal(array.compute(), RGB)
