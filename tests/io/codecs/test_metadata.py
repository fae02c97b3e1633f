"""Normalized outputs are recognized from the file itself."""

import numpy as np
import pytest
from PIL import Image

from isostain import FallbackWarning, StainMap, normalize_slide
from isostain.io import is_normalized, read_image, write_image
from isostain.phantom import phantom


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp", ".bmp"])
def test_marker_survives_renaming_and_leaves_pixels_unchanged(tmp_path, suffix):
    pixels, raw, marked = phantom((65, 63)).image, tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    write_image(raw, pixels)
    write_image(marked, pixels, normalized=True)
    renamed = marked.rename(tmp_path / "renamed.png")
    assert is_normalized(renamed)
    assert not is_normalized(raw)
    assert np.array_equal(read_image(renamed), read_image(raw))
    with Image.open(renamed) as marked_image, Image.open(raw) as raw_image:
        assert np.array_equal(marked_image, raw_image)


@pytest.mark.parametrize(
    "data", [b"", b"\x89PNG", b"\xff\xd8\xff\xfe\0\0", b"RIFF", b"BM", b"II*\0", b"text"]
)
def test_is_normalized_is_false_for_corrupt_or_missing_file(tmp_path, data):
    (tmp_path / "a.png").write_bytes(data)
    assert not is_normalized(tmp_path / "a.png")
    assert not is_normalized(tmp_path / "missing.png")
    assert not is_normalized(tmp_path)


@pytest.mark.parametrize("name", ["out.ome.tif", "out.svs"])
def test_pyramid_is_marked_unless_normalization_falls_back(tmp_path, name):
    write_image(tmp_path / "he.tif", phantom().image, mpp=0.5)
    normalize_slide(tmp_path / "he.tif", tmp_path / name)
    assert is_normalized(tmp_path / name)
    write_image(tmp_path / "bgr.tif", phantom().image[..., [1, 0, 1]], mpp=0.5)
    with pytest.warns(FallbackWarning):
        normalize_slide(tmp_path / "bgr.tif", tmp_path / name, overwrite=True, keep_unnormalized=True)
    assert not is_normalized(tmp_path / name)


def test_identity_map_preserves_source_marker(tmp_path):
    for normalized in (False, True):
        write_image(tmp_path / "a.tif", phantom().image, normalized=normalized)
        normalize_slide(tmp_path / "a.tif", tmp_path / "b.tif", StainMap(), overwrite=True)
        assert is_normalized(tmp_path / "b.tif") == normalized
