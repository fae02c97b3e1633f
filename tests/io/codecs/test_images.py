import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from isostain.errors import InputError, OutputError
from isostain.io import read_image, write_image

RGB = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)


@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [("png", "u1"), ("PNG", "u2"), ("tif", "u1"), ("tiff", "u2"), ("tif", "f4"), ("webp", "u1")],
)
@given(height=st.integers(1, 20), width=st.integers(1, 20), channels=st.sampled_from([3, 4]))
def test_lossless_round_trip(tmp_path_factory, suffix, dtype, height, width, channels):
    values = np.random.default_rng(height).random((height, width, channels))
    pixels = (values * (1 if dtype == "f4" else np.iinfo(dtype).max)).astype(dtype)[::-1]
    path = tmp_path_factory.getbasetemp() / f"é a.{suffix}"
    write_image(path, pixels)
    np.testing.assert_array_equal(read_image(path), pixels, strict=True)


@pytest.mark.parametrize(("suffix", "dtype"), [("png", "u1"), ("png", "u2"), ("tif", "i4"), ("tif", "f4")])
def test_single_channel_opens_in_pillow(tmp_path, suffix, dtype):
    labels = (RGB[..., 0].astype(int) * (1 if dtype == "u1" else 200)).astype(dtype)
    write_image(tmp_path / f"a.{suffix}", labels)
    np.testing.assert_array_equal(Image.open(tmp_path / f"a.{suffix}"), labels)


def test_tiff_stores_pixel_size(tmp_path):
    write_image(tmp_path / "a.tif", RGB, mpp=0.25)
    assert Image.open(tmp_path / "a.tif").info["dpi"] == pytest.approx((25400 / 0.25,) * 2)


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("a.jpg", np.dstack([RGB, RGB[..., 0]]), "transparency"),
        ("a.jpg", RGB.astype(np.uint16), "uint16"),
        ("a.png", RGB.astype(np.float32), "float32"),
        ("a.gif", RGB, "suffix"),
        ("a.jpg", np.zeros((1, 70000, 3), np.uint8), "use .tif"),
    ],
)
def test_write_rejects_pixels_that_format_cannot_store(tmp_path, name, pixels, message):
    with pytest.raises(OutputError, match=message):
        write_image(tmp_path / name, pixels)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save(path, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path))
    np.testing.assert_allclose(read_image(path), expected, atol=1)


@pytest.mark.parametrize(
    "options",
    [{"byteorder": ">"}, {"compression": "lzw"}, {"planarconfig": "separate"}, {"tile": (16, 16)}],
    ids=str,
)
def test_tiff_layouts_decode_to_same_pixels(tmp_path, options):
    pixels = RGB.astype(np.uint16) * 251
    stored = pixels.transpose(2, 0, 1) if "planarconfig" in options else pixels
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), pixels, strict=True)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("P", "a.png"),
        ("P", "a.tif"),
        ("P", "a.bmp"),
        ("CMYK", "a.tif"),
        ("CMYK", "a.jpg"),
        ("YCbCr", "a.tif"),
    ],
)
def test_color_models_are_converted_to_rgb(tmp_path, mode, name):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / name, quality=100) if name == "a.jpg" else image.save(tmp_path / name)
    tolerance = 0 if mode == "P" else 2
    np.testing.assert_allclose(read_image(tmp_path / name), image.convert("RGB"), atol=tolerance)


def test_trailing_exif_is_applied_and_malformed_exif_is_ignored(tmp_path):
    exif = Image.Exif()
    exif[274] = 3
    write_image(tmp_path / "a.png", RGB)
    data = (tmp_path / "a.png").read_bytes()
    for payload, expected in [(exif.tobytes()[6:], RGB[::-1, ::-1]), (b"nonsense" * 4, RGB)]:
        chunk = b"eXIf" + payload
        chunk = struct.pack(">I", len(payload)) + chunk + struct.pack(">I", zlib.crc32(chunk))
        (tmp_path / "a.png").write_bytes(data[:-12] + chunk + data[-12:])
        np.testing.assert_array_equal(read_image(tmp_path / "a.png"), expected)


def test_premultiplied_alpha_is_converted_to_straight_alpha(tmp_path):
    stored = np.array([[[100, 50, 25, 128], [0, 0, 0, 0]]], np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", extrasamples=["assocalpha"])
    assert read_image(tmp_path / "a.tif").tolist() == [[[199, 100, 50, 128], [0, 0, 0, 0]]]


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "bmp"])
@pytest.mark.parametrize("kept_fraction", [0, 0.002, 0.5, 0.95])
def test_truncated_file_error_names_path(tmp_path, suffix, kept_fraction):
    path = tmp_path / f"cut.{suffix}"
    write_image(path, RGB)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"cut\.{suffix} is .*(truncated|empty)"):
        read_image(path)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_grayscale_is_rejected(tmp_path, suffix):
    write_image(tmp_path / f"a.{suffix}", RGB[..., 0])
    with pytest.raises(InputError, match="grayscale"):
        read_image(tmp_path / f"a.{suffix}")


def test_stack_is_rejected_and_thumbnail_page_is_ignored(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([RGB, RGB]))
    with pytest.raises(InputError, match="stack of 2"):
        read_image(tmp_path / "stack.tif")
    tifffile.imwrite(tmp_path / "a.tif", RGB)
    tifffile.imwrite(tmp_path / "a.tif", RGB[::4, ::4], append=True)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), RGB)


def test_oversized_header_is_rejected(tmp_path):
    write_image(tmp_path / "a.png", RGB)
    data = bytearray((tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", 900_000, 900_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match="900000 × 900000"):
        read_image(tmp_path / "a.png")


def test_format_is_detected_from_content(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.jpg"), RGB)


def test_real_files_match_pillow(data):
    for path in sorted((data / "formats").glob("*/*")):
        image = ImageOps.exif_transpose(Image.open(path))
        try:
            pixels = read_image(path)
        except InputError as error:
            is_gray = image.mode in ("1", "L", "LA", "I;16", "I;16B") or "4a16" in path.name
            assert "grayscale" in str(error) if is_gray else path.stem in ("hopper.Lab", "multipage")
            continue
        expected = np.asarray(image.convert("RGBA" if pixels.shape[2] == 4 else "RGB"))
        pixels = pixels >> 8 if pixels.dtype == np.uint16 else pixels
        # Pillow truncates to 8 bits before dividing by alpha, an error of up to 2 × 255 / alpha levels.
        mostly_opaque = expected[..., 3] > 127 if "RGBa" in path.name else ...
        np.testing.assert_allclose(
            pixels[mostly_opaque], expected[mostly_opaque], atol=4 * ("RGBa" in path.name), err_msg=path.name
        )
