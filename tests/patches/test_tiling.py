from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from isostain.errors import InputError
from isostain.io import open_slide
from isostain.io.codecs.tiff_segments import TiffSegments
from isostain.patches import tiling
from isostain.patches.tiling import Tiling
from isostain.patches.writer import PatchWriter


def mock_tissue_mask(monkeypatch, mask, pen):
    tissue = SimpleNamespace(mask=mask, pen=pen, folds=np.zeros_like(mask), blur=np.zeros_like(mask))
    monkeypatch.setattr(tiling, "find_tissue", lambda *_, **__: tissue)


@given(st.integers(16, 300), st.floats(0, 0.6), st.floats(0, 1), st.integers(0, 99))
def test_grid_selection_matches_brute_force_pixel_count(slide_path, size, overlap, min_tissue, seed):
    noise = np.random.default_rng(seed).random((24, 28))
    mask, pen, step = noise > 0.5, noise < 0.02, size - int(overlap * size)
    full_mask, full_pen = (
        np.pad(coarse_mask.repeat(32, 0).repeat(32, 1), (0, size)) for coarse_mask in (mask, pen)
    )
    # A patch is needed unless the previous one reaches the edge.
    starts = (
        [start for start in range(0, length, step) if start == 0 or start - step + size < length]
        for length in (896, 768)
    )
    expected = [
        [x, y]
        for x, y in product(*starts)
        if round(full_mask[y : y + size, x : x + size].mean(), 4) >= min_tissue
        and full_pen[y : y + size, x : x + size].mean() <= 0.01
    ]
    with pytest.MonkeyPatch.context() as patch, open_slide(slide_path) as slide:
        mock_tissue_mask(patch, mask, pen)
        if not expected:
            with pytest.raises(InputError, match="gives no patch"):
                Tiling(size, 0.5, size - step, min_tissue).make_layout(slide)
            return
        layout = Tiling(size, 0.5, size - step, min_tissue).make_layout(slide)
    assert sorted(layout.coords.tolist()) == expected


def test_background_and_pen_are_excluded(make_slide, pixels, tmp_path):
    marked = pixels.copy()
    marked[256:384, :640] = marked[256:384, :640] * np.array([0.1, 0.6, 0.3])
    with open_slide(make_slide(tmp_path / "pen.tiff", marked)) as slide:
        x, y = Tiling(128).make_layout(slide).coords.T
    assert x.max() == 512
    assert 256 not in y
    assert {0, 512, 640} <= set(y)


@pytest.mark.parametrize(
    ("mpp", "patch_mpp", "expected"),
    [
        (0.499, 0.5, (100, 0, 100)),
        (0.2527, 0.5, (200, 0, 200)),
        (0.23, 0.5, (217, 0, 217)),
        (0.2527, 1, (400, 1, 100)),
        (0.5, 2.5, (500, 1, 125)),
        (0.8, 0.5, (62, 0, 62)),
    ],
)
def test_scale_determines_extent_and_level(slide_path, mpp, patch_mpp, expected):
    with open_slide(slide_path) as slide:
        layout = Tiling(100, patch_mpp).make_layout(slide.with_mpp(mpp, force_mpp=True))
        assert (layout.extent, layout.level, layout.level_size) == expected
        assert layout.read(slide, [0], None)[0].shape == (100, 100, 3)
    assert layout.mpp == pytest.approx(patch_mpp, rel=0.02)


@pytest.mark.parametrize("tiff_options", [{"tile": (64, 64)}, {"tile": (80, 80)}, {"rowsperstrip": 64}])
@pytest.mark.parametrize("workers", [1, 2])
def test_each_stored_tile_is_decoded_once(tiff_options, workers, tmp_path, monkeypatch):
    image = np.random.default_rng(0).integers(0, 256, (1792, 3584, 3), np.uint8)
    tifffile.imwrite(tmp_path / "a.tiff", image, **tiff_options)
    mock_tissue_mask(monkeypatch, np.ones((4, 4), bool), np.zeros((4, 4), bool))
    monkeypatch.setattr(
        "isostain.io.slides.tile_grid.CACHE_BYTES", 128 * 64**2 * 3
    )  # scaled by 1/16, like the tile area
    monkeypatch.setattr("isostain.patches.writer._TASK_PIXELS", 8 * 56**2)
    decoded, read = [], TiffSegments.read
    monkeypatch.setattr(TiffSegments, "read", lambda *call: decoded.append(call[1:]) or read(*call))
    with open_slide(tmp_path / "a.tiff") as slide:
        layout = Tiling(56).make_layout(slide.with_mpp(0.5))
        PatchWriter(slide, layout, None, "a", workers).write_hdf5_file(tmp_path / "a.h5", {})
    assert len(layout) == 32 * 64
    assert len(decoded) - len(set(decoded)) <= (0 if workers == 1 else 8)  # threads can miss a tile together


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size must be"),
        ({"size": 22.4}, "size must be"),
        ({"patch_mpp": float("nan")}, "mpp must be"),
        ({"overlap": 224}, "overlap must be from 0 to 223"),
        ({"overlap": 0.5}, "whole pixels"),
        ({"min_tissue": 50}, "from 0 to 1"),
        ({"patch_mpp": 0.1}, "too coarse"),
        ({"size": 4096, "patch_mpp": 50}, "limit is 8,192"),
    ],
)
def test_invalid_tiling_options_are_rejected(slide_path, options, message):
    with open_slide(slide_path) as slide, pytest.raises(InputError, match=message):
        Tiling(**options).make_layout(slide)


def test_patch_count_above_limit_is_rejected(slide_path, monkeypatch):
    monkeypatch.setattr(tiling, "MAX_PATCH_COUNT", 1000)
    with open_slide(slide_path) as slide, pytest.raises(InputError, match="2,688 grid positions"):
        Tiling(16).make_layout(slide)
