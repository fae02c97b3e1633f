"""Format variants from scanners, cameras and converters decode to the reference pixels, or raise an error."""

import struct
import zlib

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from isostain.color.pixels import to_uint8
from isostain.errors import InputError
from isostain.io import Level, default_bit_depth, open_slide, read_image
from isostain.io.slides.levels import StoredLevel, find_levels
from isostain.phantom import phantom

TISSUE = phantom((256, 320)).image
PLANES = TISSUE.transpose(2, 0, 1)
YCBCR = np.asarray(Image.fromarray(TISSUE).convert("YCbCr"))


def read_level(path, level=0):
    with open_slide(path) as slide:
        return slide.read(level, 0, 0, slide.levels[level].width, slide.levels[level].height)


both_readers = pytest.mark.parametrize("read", [read_image, read_level])


def split_tiles(pixels):
    return [
        pixels[y : y + 64, x : x + 64].copy()
        for y in range(0, len(pixels), 64)
        for x in range(0, pixels.shape[1], 64)
    ]


def write_encoded_tiles(path, tiles, tags, shape=TISSUE.shape, **options):
    """Write a TIFF of pre-encoded `tiles`, then overwrite `tags`."""
    options = {"tile": (64, 64), "photometric": "rgb", "compression": "zlib", "metadata": None} | options
    tifffile.imwrite(path, iter(tiles), shape=shape, dtype="u1", **options)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name, value in tags.items():
            tiff.pages.first.tags[name].overwrite(value)
    return path


def encode_jpeg2000(tile, mct=False, comment=None):
    data = imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=mct)
    segment = b"\xff\x64" + (4 + len(comment)).to_bytes(2) + b"\x00\x01" + comment if comment else b""
    return data.replace(b"\xff\x90", segment + b"\xff\x90", 1)  # before the first tile


@both_readers
@pytest.mark.parametrize(
    ("pixels", "mct", "compression", "photometric"),
    [
        (YCBCR, False, 33003, 2),  # Aperio
        (YCBCR, True, 33004, 2),  # libvips
        (YCBCR, False, 34712, 6),
        (TISSUE, True, 34712, 6),
        (TISSUE, True, 33005, 2),
        (TISSUE, True, 33003, 2),  # mislabeled, as by tifffile
        (TISSUE, False, 33004, 2),
    ],
    ids=range(7),
)
def test_jpeg2000_decodes_to_rgb_regardless_of_tags(tmp_path, read, pixels, mct, compression, photometric):
    tags = {"Compression": compression, "PhotometricInterpretation": photometric}
    path = write_encoded_tiles(
        tmp_path / "a.tif", [encode_jpeg2000(tile, mct) for tile in split_tiles(pixels)], tags
    )
    np.testing.assert_allclose(read(path), TISSUE, atol=3)


@pytest.mark.parametrize("is_converted_twice", [False, True])
def test_libvips_levels_converted_to_ycbcr_twice_are_omitted(tmp_path, is_converted_twice):
    half = np.asarray(Image.fromarray(YCBCR if is_converted_twice else TISSUE).reduce(2).convert("YCbCr"))
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for level in (YCBCR, half):
            tiff.write(level, tile=(64, 64), compression=33004, metadata=None)
    with open_slide(tmp_path / "a.tif") as slide:
        assert len(slide.levels) == (1 if is_converted_twice else 2)
    np.testing.assert_allclose(read_level(tmp_path / "a.tif"), TISSUE, atol=3)


def test_dark_bio_formats_jpeg2000_is_read_as_rgb(tmp_path):
    dark = TISSUE // 4 + 96
    path = write_encoded_tiles(
        tmp_path / "a.tif",
        [encode_jpeg2000(tile, comment=b"JJ2000") for tile in split_tiles(dark)],
        {"Compression": 33003},
    )
    np.testing.assert_array_equal(read_level(path), dark)


@both_readers
@pytest.mark.parametrize(
    ("pixels", "software"), [(TISSUE, "OME Bio-Formats 7.3.1"), (YCBCR, "another")], ids=range(2)
)
def test_planar_jpeg_tagged_ycbcr_decodes_to_rgb(tmp_path, read, pixels, software):
    tiles = [
        imagecodecs.jpeg8_encode(tile, 100)
        for plane in pixels.transpose(2, 0, 1)
        for tile in split_tiles(plane)
    ]
    tags = {"Compression": 7, "PhotometricInterpretation": 6}
    path = write_encoded_tiles(
        tmp_path / "a.tif", tiles, tags, PLANES.shape, planarconfig="separate", software=software
    )
    np.testing.assert_allclose(read(path), TISSUE, atol=5)


def pad_to_tiles(pixels):
    return np.pad(pixels, ((0, -len(pixels) % 64), (0, -pixels.shape[1] % 64), (0, 0)))


@pytest.mark.parametrize("has_resolution", [True, False])
def test_padded_levels_get_exact_downsample_or_are_omitted(tmp_path, has_resolution):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for factor in (1, 2, 4, 8):
            resolution = (4e4 / factor,) * 2 if has_resolution else None
            tiff.write(
                pad_to_tiles(TISSUE[::factor, ::factor]), tile=(64, 64), resolution=resolution, metadata=None
            )
    with open_slide(tmp_path / "a.tif") as slide:
        factors = (1, 2, 4, 8) if has_resolution else (1, 2, 4)
        assert slide.levels == tuple(Level(320 // factor, 256 // factor, factor) for factor in factors)
    np.testing.assert_array_equal(read_level(tmp_path / "a.tif", 2), TISSUE[::4, ::4])


@given(st.integers(4, 400), st.integers(4, 400), st.sampled_from([2, 4]), st.booleans())
def test_tile_aligned_levels_get_exact_downsample(column_count, row_count, step, pad):
    sizes = [(column_count * 512 // step**level, row_count * 512 // step**level) for level in range(5)]
    sizes = [(width + -width % 512 * pad, height + -height % 512 * pad) for width, height in sizes]
    levels = find_levels(
        [StoredLevel(size, (512, 512), step**level if pad else None) for level, size in enumerate(sizes)]
    )
    assert [level.downsample for level in levels.values()] == [step**level for level in range(5)]


def test_philips_levels_get_exact_downsample(tmp_path):
    spacing = '<Attribute Name="DICOM_PIXEL_SPACING">"{0}" "{0}"</Attribute>'.format
    representations = "".join(
        f'<DataObject ObjectType="PixelDataRepresentation">{spacing(0.00025 * factor)}</DataObject>'
        for factor in (1, 2, 4)
    )
    xml = (
        '<DataObject ObjectType="DPUfsImport"><Attribute Name="PIM_DP_SCANNED_IMAGES"><Array>'
        f'<DataObject ObjectType="DPScannedImage"><Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>{spacing(0.00025)}'
        f'<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>{representations}</Array></Attribute>'
        "</DataObject></Array></Attribute></DataObject>"
    )
    with tifffile.TiffWriter(tmp_path / "a.tiff") as tiff:
        for factor in (1, 2, 4):
            options = {"software": "Philips DP v1.0", "description": xml, "subfiletype": int(factor > 1)}
            tiff.write(pad_to_tiles(TISSUE[::factor, ::factor]), tile=(64, 64), metadata=None, **options)
    with open_slide(tmp_path / "a.tiff") as slide:
        assert slide.levels == (Level(320, 256, 1), Level(160, 128, 2), Level(80, 64, 4))


def test_missing_tile_is_downsampled_from_finer_levels(tmp_path):
    levels = [np.array(Image.fromarray(TISSUE).reduce(factor)) for factor in (1, 2, 4)]
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        for level, empty_indices in zip(levels, ({0}, {0, 1, 5}, {0, 1}), strict=True):
            tiles = (
                b"" if index in empty_indices else zlib.compress(pad_to_tiles(tile).tobytes())
                for index, tile in enumerate(split_tiles(level))
            )
            options = {
                "tile": (64, 64),
                "compression": "zlib",
                "description": "Aperio Image Library",
                "metadata": None,
            }
            tiff.write(tiles, shape=level.shape, dtype="u1", **options)
    for index, level in enumerate(levels):
        level[: 64 >> index, : 64 >> index] = 255  # a tile missing from level 0 is unscanned
        np.testing.assert_allclose(read_level(tmp_path / "a.svs", index), level, atol=2)


@both_readers
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_uint16_samples_are_scaled_from_default_bit_depth(tmp_path, read, name, bit_depth):
    imagecodecs.imwrite(tmp_path / name, np.rint(TISSUE * ((2**bit_depth - 1) / 255)).astype(np.uint16))
    with default_bit_depth(bit_depth):
        np.testing.assert_array_equal(to_uint8(read(tmp_path / name)), TISSUE)


@both_readers
@pytest.mark.parametrize(
    "options",
    [{"extratags": [(281, "H", 3, (4095,) * 3)]}, {"ome": True, "metadata": {"SignificantBits": 12}}],
)
def test_dark_image_is_scaled_by_metadata_bit_depth(tmp_path, read, options):
    tifffile.imwrite(tmp_path / "a.tif", np.rint(TISSUE // 5 * (4095 / 255)).astype(np.uint16), **options)
    np.testing.assert_array_equal(to_uint8(read(tmp_path / "a.tif")), TISSUE // 5)


@pytest.mark.parametrize("opaque", [4095, 65535])
def test_alpha_of_12_bit_image_stays_opaque(tmp_path, opaque):
    imagecodecs.imwrite(
        tmp_path / "a.png", np.dstack([TISSUE * np.uint16(16), np.full((256, 320), opaque, np.uint16)])
    )
    assert read_image(tmp_path / "a.png", bit_depth=12).min(axis=(0, 1))[3] == 65535


def test_all_tiles_of_slide_use_same_bit_depth(tmp_path):
    expected = TISSUE.copy()
    expected[:64, :64] //= 8
    tifffile.imwrite(tmp_path / "a.tif", np.rint(expected * (4095 / 255)).astype(np.uint16), tile=(64, 64))
    with default_bit_depth(12):
        np.testing.assert_array_equal(read_level(tmp_path / "a.tif"), expected)


@both_readers
@pytest.mark.parametrize(
    "options",
    [
        {"compression": "jpeg", "rowsperstrip": 128},
        {"compression": "jpeg", "tile": (128, 128)},
        {"compression": "jpeg2000", "tile": (128, 128)},
        {"compression": "zlib", "rowsperstrip": 128},
    ],
    ids=str,
)
def test_zeroed_sector_raises_corrupt_tile_error(tmp_path, read, options):
    tifffile.imwrite(tmp_path / "a.tif", TISSUE, **options)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff, (tmp_path / "a.tif").open("r+b") as file:
        file.seek(tiff.pages.first.dataoffsets[1] + 1500)
        file.write(bytes(512))
    with pytest.raises(InputError, match="corrupt tile"):
        read(tmp_path / "a.tif")


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"progressive": True}], ids=str)
def test_flat_jpeg_with_zeroed_metadata_is_accepted(tmp_path, options):
    pixels = np.full((1024, 1024, 3), 240, np.uint8)
    pixels[:16, :320] = TISSUE[:16]
    Image.fromarray(pixels).save(tmp_path / "a.jpg", icc_profile=bytes(2000), **options)
    with (tmp_path / "a.jpg").open("ab") as file:
        file.write(bytes(2000) + b"\xff\xd9")
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg"), Image.open(tmp_path / "a.jpg"), atol=1)


def test_flat_zero_padded_jpeg2000_is_accepted(tmp_path):
    pixels = np.zeros((64, 256, 3), np.uint8)
    pixels[:, 64:128], pixels[:, 128:192], pixels[::2, 192::2] = 128, 255, 255
    tiles = [encode_jpeg2000(tile) + bytes(600) for tile in split_tiles(pixels)]
    np.testing.assert_array_equal(
        read_level(write_encoded_tiles(tmp_path / "a.tif", tiles, {"Compression": 33005}, pixels.shape)),
        pixels,
    )


@both_readers
@pytest.mark.parametrize("kept_bytes", [64 * 32 * 3, 64 * 64 * 3 - 30])
@pytest.mark.parametrize("compression", ["none", "zlib", "zlib with a predictor"])
def test_truncated_tile_raises_corrupt_tile_error(tmp_path, read, kept_bytes, compression):
    tiles = [tile.tobytes() for tile in split_tiles(TISSUE)]
    tiles[6] = tiles[6][:kept_bytes]
    if compression == "none":
        path = write_encoded_tiles(tmp_path / "a.tif", tiles, {"Compression": 1})
    else:
        path = write_encoded_tiles(
            tmp_path / "a.tif", map(zlib.compress, tiles), {}, predictor="predictor" in compression
        )
    with pytest.raises(InputError, match="corrupt tile at x=64, y=64"):
        read(path)


def make_lut(*color):
    return np.outer(color, np.arange(256)).astype(np.uint8)


def encode_ome_color(rgb):
    return struct.unpack(">i", bytes([*rgb, 255]))[0]


@both_readers
@pytest.mark.parametrize(
    ("planes", "flavor", "metadata"),
    [
        (PLANES, "imagej", {"mode": "composite"}),
        (PLANES * np.uint16(257), "imagej", {"mode": "composite"}),
        (PLANES[[2, 0, 1]], "imagej", {"LUTs": [make_lut(0, 0, 1), make_lut(1, 0, 0), make_lut(0, 1, 0)]}),
        (PLANES, "ome", {}),
        (PLANES * np.uint16(257), "ome", {}),
        (PLANES[::-1], "ome", {"Channel": {"Name": ["Blue", "Green", "Red"]}}),
        (
            PLANES[::-1],
            "ome",
            {"Channel": {"Color": [encode_ome_color(row) for row in 255 * np.eye(3, dtype=int)[::-1]]}},
        ),
    ],
    ids=range(7),
)
def test_three_channel_pages_are_read_in_rgb_order(tmp_path, read, planes, flavor, metadata):
    tifffile.imwrite(
        tmp_path / "a.tif",
        planes,
        photometric="minisblack",
        metadata={"axes": "CYX"} | metadata,
        **{flavor: True},
    )
    np.testing.assert_array_equal(to_uint8(read(tmp_path / "a.tif")), TISSUE)


@pytest.mark.parametrize(
    ("planes", "metadata"),
    [
        (PLANES, {"axes": "ZYX"}),
        ((255 - PLANES) // 3, {"axes": "CYX"}),
        (PLANES, {"axes": "CYX", "LUTs": [make_lut(0, 1, 1), make_lut(1, 0, 1), make_lut(1, 1, 0)]}),
        (PLANES / np.float32(255), {"axes": "CYX"}),
    ],
    ids=["focal planes", "dark", "fluorophores", "concentrations"],
)
def test_non_rgb_three_page_stacks_are_rejected(tmp_path, planes, metadata):
    tifffile.imwrite(tmp_path / "a.tif", planes, imagej=True, metadata=metadata)
    with pytest.raises(InputError, match=r"stack|fluorescence"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("name", "message", "description"),
    [
        ("a.czi", "JPEG XR compression is not supported", "JPEG XR"),
        ("a.bif", 'Bad direction attribute "LEFT"', "DP 200"),
    ],
)
def test_unsupported_openslide_variant_error_names_format(tmp_path, monkeypatch, name, message, description):
    def raise_openslide_error(*_):
        raise openslide.OpenSlideError(message)

    monkeypatch.setattr(openslide.OpenSlide, "__init__", raise_openslide_error)
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=f"{description}, which OpenSlide cannot read; export it"):
        open_slide(tmp_path / name)


def test_real_ycbcr_jpeg2000_files_match_openslide(data):
    directory = data / "reported/files"
    aperio = np.asarray(
        openslide.OpenSlide(directory / "j2k_ycbcr_444.svs").read_region((0, 0), 0, (1024, 1024))
    )[..., :3]
    for name in ("j2k_ycbcr_444.svs", "j2k_dicom_ybr_ict", "j2k_dicom_ybr_full_422"):
        assert np.abs(read_level(directory / name).astype(int) - aperio).mean() < 5
