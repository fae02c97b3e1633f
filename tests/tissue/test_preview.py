import io

import numpy as np
import pytest
from PIL import Image

from isostain.io import read_image, read_stored_image
from isostain.io.codecs.decoding import apply_orientation
from isostain.tissue.mask import TissueMask
from isostain.tissue.preview import LEGEND, read_thumbnail


def make_mask(mpp, orientation=1, shape=(60, 100)):
    """One sample for every 10 × 10 pixels, with a dark top left corner."""
    kinds, pixels = np.ones(shape, np.uint8), np.full((*shape, 3), 200, np.uint8)
    pixels[:20, :20] = 50
    source_shape = shape[0] * 10, shape[1] * 10
    return TissueMask(kinds, source_shape, mpp, np.full(3, 255.0), "H&E", pixels, _orientation=orientation)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_legend_and_scale_bar_are_upright_below_unchanged_overlay(orientation, tmp_path):
    mask, path = make_mask(0.5, orientation), tmp_path / "mask.png"
    mask.save(path)
    assert read_stored_image(path)[1] == orientation
    displayed, overlay = read_image(path), apply_orientation(mask.overlay(), orientation)
    height, width, _ = overlay.shape
    np.testing.assert_array_equal(displayed[:height, :width], overlay)
    legend, scale_bar = np.vsplit(displayed[height:], 2)
    assert all((legend == color).all(-1).sum() > 100 for color in LEGEND.values())
    bar_length = (scale_bar[len(scale_bar) // 2, 6:] == 0).all(-1).argmin()
    assert bar_length * 5 == (200 if orientation < 5 else 50)  # µm, at 5 µm per sample

    thumbnail = read_thumbnail(path)
    source_panel = np.hsplit(np.asarray(Image.open(io.BytesIO(thumbnail.webp))), 2)[0]
    corners = np.ix_([0, -1], [2, -3])
    expected = apply_orientation(np.hsplit(mask.overlay(), 2)[0], orientation)
    np.testing.assert_allclose(source_panel[corners], expected[corners], atol=30)
    assert thumbnail.scale_bar == ((0.2, "200 µm") if orientation < 5 else (100 / 600, "100 µm"))


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (900, 1)])
def test_unknown_mpp_gives_legend_without_scale_bar(shape, tmp_path):
    make_mask(None, shape=shape).save(tmp_path / "mask.png")
    assert len(read_image(tmp_path / "mask.png")) == shape[0] + 2 * max(12, shape[1] // 30)
    assert read_thumbnail(tmp_path / "mask.png").scale_bar is None
