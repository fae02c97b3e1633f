import multiprocessing
import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from isostain.errors import InputError
from isostain.io import Level, open_slide, read_image, write_image

RGB = np.random.default_rng(0).integers(0, 256, (300, 420, 3), np.uint8)
PLANES = RGB.transpose(2, 0, 1)
LAYOUTS = {
    "tiled": (RGB, {"tile": (64, 96), "compression": "zlib"}),
    "thin strips": (RGB, {"rowsperstrip": 7, "compression": "lzw", "predictor": True}),
    "one raw strip": (RGB, {"rowsperstrip": 300}),
    "raw planes": (PLANES, {"planarconfig": "separate"}),
    "tiled planes": (PLANES, {"planarconfig": "separate", "tile": (64, 64)}),
    "jpeg 2000": (RGB, {"tile": (128, 128), "compression": "jpeg2000"}),
    "16-bit big-endian": ((RGB.astype(np.uint16) * 257) ^ 64, {"byteorder": ">"}),
    "12 bits in 16": (
        np.rint(RGB * (4095 / 255)).astype(np.uint16),
        {"tile": (64, 64), "extratags": [(281, "H", 3, (4095,) * 3)]},
    ),
    "imagej channels": (PLANES, {"photometric": "minisblack", "imagej": True, "metadata": {"axes": "CYX"}}),
    "opaque alpha": (np.dstack([RGB, np.full((300, 420), 255, np.uint8)]), {"tile": (64, 64)}),
    "padding channel": (np.dstack([RGB, 0 * RGB[..., 0]]), {"extrasamples": ["unspecified"]}),
    "ome channels": (PLANES, {"photometric": "minisblack", "ome": True, "metadata": {"axes": "CYX"}}),
}


def read_level(slide, level=0):
    return slide.read(level, 0, 0, slide.levels[level].width, slide.levels[level].height)


@pytest.fixture(scope="module", params=LAYOUTS)
def slide(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("layout") / "a.tif"
    pixels, options = LAYOUTS[request.param]
    tifffile.imwrite(path, pixels, **{"photometric": "rgb"} | options)
    with open_slide(path) as slide:
        yield slide


@given(
    x=st.integers(-80, 450), y=st.integers(-80, 330), width=st.integers(0, 500), height=st.integers(0, 400)
)
def test_region_equals_crop_with_white_padding(slide, x, y, width, height):
    expected = Image.new("RGB", (width, height), "white")
    expected.paste(Image.fromarray(RGB), (-x, -y))
    region = slide.read(0, x, y, width, height)
    np.testing.assert_array_equal(region, np.asarray(expected), strict=True)
    region[:] = 0  # the caller owns the array: writing to it must not affect the cache


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_processes_read_concurrently(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, tile=(16, 16))
    with open_slide(tmp_path / "a.tif") as slide:

        def check_pixels():
            assert all(np.array_equal(read_level(slide), RGB) for _ in range(5))

        children = [multiprocessing.get_context("fork").Process(target=check_pixels) for _ in range(3)]
        for child in children:
            child.start()
    for child in children:
        child.join()
        assert child.exitcode == 0


def test_threads_read_concurrently(slide):
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda y: slide.read(0, 0, y, 420, 10), range(0, 300, 10)))
    np.testing.assert_array_equal(np.vstack(rows), RGB)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_reported_but_not_applied(tmp_path, orientation):
    tifffile.imwrite(tmp_path / "a.tif", RGB, tile=(64, 64), extratags=[(274, "H", 1, orientation)])
    with open_slide(tmp_path / "a.tif") as slide:
        assert slide.orientation == orientation
        np.testing.assert_array_equal(read_level(slide), RGB)
        np.testing.assert_array_equal(slide.read(0, 10, 30, 70, 90), RGB[30:120, 10:80])


def test_palette_tiff_and_png_open_as_slides(tmp_path):
    for name in ("a.tif", "a.png"):
        Image.fromarray(RGB).convert("P").save(tmp_path / name)
        with open_slide(tmp_path / name) as slide:
            np.testing.assert_array_equal(read_level(slide), read_image(tmp_path / name))


def test_missing_and_transparent_tiles_are_white(tmp_path):
    opaque, transparent = np.full((16, 16, 4), (9, 9, 9, 255), np.uint8), np.zeros((16, 16, 4), np.uint8)
    tiles = iter([opaque, None, transparent])
    tifffile.imwrite(
        tmp_path / "a.tif", tiles, shape=(16, 48, 4), dtype="u1", tile=(16, 16), compression="zlib"
    )
    with open_slide(tmp_path / "a.tif") as slide:
        assert read_level(slide)[0, ::16].tolist() == [[9] * 3, [255] * 3, [255] * 3]


@pytest.mark.parametrize("subifds", [0, 2])
def test_levels_exclude_label_image(tmp_path, subifds):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(RGB, tile=(64, 64), subifds=subifds, metadata=None)
        for step in (2, 8):
            tiff.write(RGB[::step, ::step], tile=(64, 64), subfiletype=1, metadata=None)
        tiff.write(RGB[:100, :90], tile=(64, 64), metadata=None)
    with open_slide(tmp_path / "a.tif") as slide:
        assert slide.levels == (Level(420, 300, 1), Level(210, 150, 2), Level(53, 38, 8))
        np.testing.assert_array_equal(read_level(slide, 2), RGB[::8, ::8])
        with pytest.raises(InputError, match="levels 0 to 2"):
            slide.read(3, 0, 0, 1, 1)


@pytest.mark.parametrize(
    ("options", "mpp"),
    [
        ({"resolution": (40000, 40000), "resolutionunit": "centimeter"}, 0.25),
        ({"resolution": (50800, 50800), "resolutionunit": "inch"}, 0.5),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (2e6, 2e6), "resolutionunit": "centimeter"}, None),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "um"}}, 0.5),
        ({"resolution": (0.004, 0.004), "imagej": True, "metadata": {"unit": "nm"}}, 0.25),
        ({"resolution": (2000, 2000), "imagej": True, "metadata": {"unit": "mm"}}, 0.5),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "microns"}}, 0.5),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "pixels"}}, None),
        ({"ome": True, "metadata": {"PhysicalSizeX": 243, "PhysicalSizeXUnit": "nm"}}, 0.243),
        ({"description": "Aperio Image Library|AppMag = 20|MPP = 0,4990", "metadata": None}, 0.499),
        ({}, None),
    ],
)
def test_mpp_is_read_from_metadata(tmp_path, options, mpp):
    tifffile.imwrite(tmp_path / "a.tif", RGB, **options)
    with open_slide(tmp_path / "a.tif") as slide:
        assert slide.mpp == pytest.approx(mpp)


@pytest.mark.parametrize(
    ("pixels", "options", "message"),
    [
        (RGB[..., 0], {}, "grayscale"),
        (np.stack([RGB, RGB]), {}, "stack of 2"),
        (PLANES, {"photometric": "minisblack", "ome": True, "metadata": {"axes": "ZYX"}}, "grayscale"),
        (
            PLANES,
            {
                "photometric": "minisblack",
                "ome": True,
                "metadata": {"axes": "CYX", "Channel": {"Fluor": ["a"] * 3}},
            },
            "fluorescence",
        ),
    ],
)
def test_grayscale_stacks_and_fluorescence_are_rejected(tmp_path, pixels, options, message):
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(64, 64), **options)
    with pytest.raises(InputError, match=message):
        open_slide(tmp_path / "a.tif")


def test_file_with_second_scan_is_rejected(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(RGB, tile=(64, 64))
        tiff.write(RGB[:225, :315], tile=(64, 64))
    with pytest.raises(InputError, match="several scans"):
        open_slide(tmp_path / "a.ome.tif")


@pytest.mark.parametrize(
    ("length", "message"), [(2_000_000_000, "the limit is"), (90_000, "lacks their tiles")]
)
def test_oversized_header_is_rejected(tmp_path, length, message):
    tifffile.imwrite(tmp_path / "a.tif", RGB, tile=(64, 64), compression="zlib")
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for tag in ("ImageWidth", "ImageLength"):
            tiff.pages.first.tags[tag].overwrite(length, dtype="I")
    with pytest.raises(InputError, match=message):
        open_slide(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.svs", "a.ndpi", "a.mrxs", "a.dcm", "a.tif"])
def test_missing_empty_or_invalid_file_error_names_path(tmp_path, name):
    for content in (None, b"", b"<html>not found</html>", b"II*\0" + bytes(200)):
        if content is not None:
            (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=name):
            open_slide(tmp_path / name)


@pytest.mark.parametrize("kept_bytes", [8, 250, 50_000])
def test_truncated_slide_is_rejected_on_open(tmp_path, kept_bytes):
    tifffile.imwrite(tmp_path / "a.tif", RGB, tile=(64, 64), compression="jpeg")
    os.truncate(tmp_path / "a.tif", kept_bytes)
    with pytest.raises(InputError, match=r"a\.tif is truncated"):
        open_slide(tmp_path / "a.tif")


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
def test_corrupt_tile_error_names_coordinates(tmp_path, compression):
    tifffile.imwrite(tmp_path / "a.tif", RGB, tile=(128, 128), compression=compression)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff, (tmp_path / "a.tif").open("r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[1] + 3000)
        file.write(bytes(512))
    with (
        open_slide(tmp_path / "a.tif") as slide,
        pytest.raises(InputError, match="corrupt tile at x=128, y=0"),
    ):
        read_level(slide)


def test_jpeg_zeroed_sector_is_rejected_and_padding_is_accepted(tmp_path):
    write_image(tmp_path / "a.jpg", RGB)
    data = (tmp_path / "a.jpg").read_bytes()
    (tmp_path / "a.jpg").write_bytes(data[:5000] + bytes(512) + data[5512:])
    with pytest.raises(InputError, match="damaged"):
        read_image(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes(data[:-2] + bytes(12) + data[-2:])  # as some cameras pad theirs
    np.testing.assert_array_equal(read_image(tmp_path / "a.jpg"), imagecodecs.jpeg8_decode(data))


def test_origin_equals_openslide_bounds(leica):
    path, pixels, origin = leica
    with open_slide(path) as slide:
        assert slide.origin == origin and slide.canvas[0] > pixels.shape[1::-1]
        assert slide.mpp == pytest.approx(0.5)
        np.testing.assert_array_equal(read_level(slide), pixels)
        np.testing.assert_array_equal(read_level(slide, 1), pixels[::4, ::4])


def test_missing_philips_tiles_are_white(tmp_path):
    xml = (
        '<DataObject ObjectType="DPUfsImport"><Attribute Name="PIM_DP_SCANNED_IMAGES"><Array>'
        '<DataObject ObjectType="DPScannedImage"><Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>'
        '<Attribute Name="DICOM_PIXEL_SPACING">"0.00025" "0.00025"</Attribute>'
        '<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>'
        '<DataObject ObjectType="PixelDataRepresentation">'
        '<Attribute Name="DICOM_PIXEL_SPACING">"0.00025" "0.00025"</Attribute>'
        "</DataObject></Array></Attribute></DataObject></Array></Attribute></DataObject>"
    )
    options = {
        "shape": (64, 128, 3),
        "dtype": "u1",
        "tile": (64, 64),
        "compression": "zlib",
        "metadata": None,
    }
    tiles = iter([RGB[:64, :64], None])
    tifffile.imwrite(tmp_path / "a.tiff", tiles, software="Philips DP v1.0", description=xml, **options)
    assert openslide.OpenSlide.detect_format(tmp_path / "a.tiff") == "philips"
    with open_slide(tmp_path / "a.tiff") as slide:
        assert slide.mpp == pytest.approx(0.25)
        np.testing.assert_array_equal(
            read_level(slide), np.hstack([RGB[:64, :64], np.full((64, 64, 3), 255)])
        )


@pytest.mark.parametrize(
    ("name", "mpp"),
    [
        ("CMU-1-Small-Region.svs", 0.499),
        ("CMU-1-Small-Region.jpeg.tiff", None),
        ("luna-at2-jp2k33003.svs", 0.5026),
        ("small.svs", 0.499),
        ("boxes.tiff", None),
        ("dicom-boxes/boxes_1.dcm", 0.499),
    ],
)
def test_real_slides_match_openslide(data, name, mpp):
    with (
        open_slide(data / "slides" / name) as slide,
        openslide.OpenSlide(data / "slides" / name) as reference,
    ):
        assert slide.canvas == reference.level_dimensions and slide.mpp == pytest.approx(mpp)
        size = [min(length, 1500) for length in reference.dimensions]
        expected = np.asarray(reference.read_region((0, 0), 0, size))[..., :3]
        assert np.abs(slide.read(0, 0, 0, *size).astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("name", "reference_name", "max_error"),
    [
        ("dicom-cmu-jpeg", "CMU-1-Small-Region.svs", 5),
        ("CMU-1-Small-Region.webp.tiff", "CMU-1-Small-Region.svs", 8),
        ("bfconvert-JPEG.ome.tiff", "bfconvert-LZW.ome.tiff", None),
    ],
)
def test_real_slides_unsupported_by_openslide_match_reference(data, name, reference_name, max_error):
    with (
        open_slide(data / "slides" / name) as slide,
        open_slide(data / "slides" / reference_name) as reference,
    ):
        if max_error:
            assert np.abs(read_level(slide).astype(int) - read_level(reference)).mean() < max_error
        else:
            for opened_slide in (slide, reference):
                np.testing.assert_array_equal(read_level(opened_slide), tifffile.imread(opened_slide.path))


def test_real_ndpi_is_rejected_as_fluorescence_and_read_as_brightfield(data, tmp_path):
    with pytest.raises(InputError, match=r"fluorescence scan \(TRITC"):
        open_slide(data / "slides/hamamatsu-TRITC.ndpi")
    path = shutil.copyfile(data / "slides/hamamatsu-TRITC.ndpi", tmp_path / "as-brightfield.ndpi")
    with tifffile.TiffFile(path) as tiff, path.open("r+b") as file:
        file.seek(tiff.pages.first.tags[65441].valueoffset)
        file.write(struct.pack("<I", 0))
        expected = tiff.pages.first.asarray()[1000:1500, 700:1300]
    with open_slide(path) as slide:
        assert slide.mpp == pytest.approx(0.228, abs=1e-3)
        np.testing.assert_array_equal(slide.read(0, 700, 1000, 600, 500), expected)
