import numpy as np
import pytest

from isostain.nuclei.export.density_map import DensityMap
from isostain.nuclei.measurements import Measurements
from isostain.nuclei.summary import AreaSample


def test_density_is_per_tissue_area_and_nan_on_background():
    density, x, y = DensityMap(3000, 1000, 0.5), np.arange(2.0, 3000, 4), np.arange(2.0, 1000, 4)
    tissue = np.broadcast_to(x < 2000, (len(y), len(x)))
    density.add_area_sample(AreaSample((0, 0, 3000, 1000), x, y, tissue.astype(np.uint8), tissue))
    for left, pitch in ((0, 20), (1000, 40)):  # 10 µm and 20 µm apart
        centroids = np.mgrid[pitch / 2 : 1000 : pitch, pitch / 2 : 1000 : pitch].reshape(2, -1)
        density.add_nuclei(Measurements(left + centroids[0], *[centroids[1]] * 11))
    center_row = density.compute_densities()[30]
    assert center_row[[30, 95, 122]] == pytest.approx([10_000, 2_500, 2_500], rel=0.1)
    assert np.isnan(center_row[126:]).all()
    dense, sparse, background = density.draw_preview()[80, [80, 250, 450]].astype(int)
    assert background.sum() == 3 * 255 > dense.sum() > sparse.sum()
